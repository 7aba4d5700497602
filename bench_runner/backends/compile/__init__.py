"""torch.compile, on the whole model or on its repeated blocks."""
