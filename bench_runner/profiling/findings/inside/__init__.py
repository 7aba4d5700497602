"""What runs inside the script: it may import only the standard library and torch."""
