"""What a training step needs of a model: its loss, or a step of the user's own."""
