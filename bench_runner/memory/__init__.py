"""A step's peak memory: its measurement, its parts, its prediction, and `fit`.

In a worker, `recording` and `owners` turn a profile into allocations, and `breakdown` sums them up. In the supervisor,
`prediction` chooses small probes, `extrapolation` scales their allocations, and `need` sets the result against a limit.
`fit` is the command, and `what_fits` does the same for a row that ran out of memory.
`plans` finds the accumulation and checkpointing that make a training batch fit, for both and for `tune`.
"""
