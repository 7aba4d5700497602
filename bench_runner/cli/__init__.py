"""Parses a command, calls the library and sets the exit code."""
