"""Speeds up the largest parts of a model that a mode cannot take whole."""
