"""What slows a script down, and how to fix it."""
