"""A step's peak memory: its measurement, its parts, its prediction, and `fit`."""
