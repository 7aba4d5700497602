"""The calls that `replay` times and checks: from a file, a data set or the model's example."""
