"""The built-in networks, written on torch alone."""
