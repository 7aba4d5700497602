"""`tune`: searches for the fastest setting within the limits, and confirms it."""
