"""Reads checkpoints and saved models safely, and loads their weights into a module."""
