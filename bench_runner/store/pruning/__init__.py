"""Finds what takes a store's space, and removes the files that nothing needs."""
