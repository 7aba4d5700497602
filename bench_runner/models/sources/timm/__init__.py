"""Models of the timm library."""
