"""Records, sweeps and the rows that they make."""
