"""Asks SLURM, NVML and the environment about this machine. No torch."""
