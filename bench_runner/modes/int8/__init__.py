"""int8: choosing the layers that stay in float, for every mode, and quantizing for PyTorch's own."""
