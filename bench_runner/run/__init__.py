"""Runs sweeps: on this machine or on SLURM, as jobs that start workers."""
