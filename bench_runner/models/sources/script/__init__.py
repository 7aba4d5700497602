"""A module that a script has called, with its recorded calls."""
