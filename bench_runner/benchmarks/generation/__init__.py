"""The `generate` benchmark."""
