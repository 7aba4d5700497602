"""The user's own model."""
