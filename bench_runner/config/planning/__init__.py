"""Turns composed configs into validated experiments with signatures."""
