"""Imports a model's code, hashes its source files, and names the packages that it lacks."""
