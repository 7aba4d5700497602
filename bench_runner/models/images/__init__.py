"""Turns image files into a model's input: decoding, crops, and each model's own preprocessing."""
