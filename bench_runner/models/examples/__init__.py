"""Inputs that are not plain noise: the user's own examples, and what a model's processor makes."""
