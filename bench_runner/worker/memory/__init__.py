"""Finds out what a step allocates, and bounds it."""
