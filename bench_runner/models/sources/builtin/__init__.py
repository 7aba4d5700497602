"""The models that come with bench-runner."""
