"""Finds the fastest way to run a model within limits on quality, memory, latency and time."""
