"""Reads users' data sets, and loads them in batches with each stage timed."""
