"""The ways to execute a model. A mode's spec names a subclass of `Mode`."""
