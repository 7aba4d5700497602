"""What runs within a training script. It needs only the standard library and torch."""
