"""Bundles: one zip file with all that a colleague needs to run an experiment again. See docs/reference/files.md."""
