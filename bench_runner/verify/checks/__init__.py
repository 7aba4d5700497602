"""What a check does inside a worker: it records outputs, varies inputs, and measures differences."""
