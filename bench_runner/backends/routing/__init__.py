"""Sends each call of a workload to a program that holds for its size."""
