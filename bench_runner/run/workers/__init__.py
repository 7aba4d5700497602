"""Starts fresh worker processes from a fork server, and sends them requests."""
