"""The code that runs a model in a setting. The benchmarks use it, and each export holds a copy.

So it imports nothing of bench-runner but `status`, which is copied with it.
"""
