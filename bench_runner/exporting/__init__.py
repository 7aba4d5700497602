"""Writes a measured setting as a folder that runs without bench-runner, and checks such a folder."""
