"""`tune`: searches for the fastest setting within the limits, and confirms it.

From the command to the answer:

1. `options` holds the flags, and `plan` turns them and the overrides into a `SearchPlan`.
2. `tune` opens the devices and the sweep, here or in jobs, and starts the search.
3. `search` decides what to try next. It measures nothing itself, but hands each `Probe` to a `Prober` (see `probe`).
4. `prober` runs a probe as a stored experiment, whose config `probe_config` writes.
5. `result` is what the search found, and `stored` keeps it in the sweep's folder.

`advice` is separate: it chooses a setting among the rows of any sweep.
"""
