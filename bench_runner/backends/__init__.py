"""The ways to run a model, which `optimize=` chooses among. Each is a folder with its spec."""
