"""Sweep the settings of PyTorch models, and keep results that a signature reproduces."""

__version__ = "0.1.0"
