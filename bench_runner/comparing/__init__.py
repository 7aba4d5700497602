"""Compares runs and commits: the regression gate, bisection and history."""
