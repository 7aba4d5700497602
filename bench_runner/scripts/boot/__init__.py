"""Starts the agent in each of a script's processes. It needs only the standard library of Python 3.10."""
