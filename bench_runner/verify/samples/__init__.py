"""The check of a variant of `data`: that it gives the samples of its first value."""
