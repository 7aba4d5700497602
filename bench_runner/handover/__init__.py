"""Writes the code and the files of an export, and runs them again for its check. This happens in workers."""
