"""Parses a command, calls a workflow and sets the exit code."""
