"""The demucs package's models."""
