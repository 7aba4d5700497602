"""Copies of the user's code, from which an experiment can run again."""
