"""Checks a setting's results against those of eager fp32.

In the supervisor, `verification.verify` checks a row by the steps in `check`. `driver` runs each comparison, for rows
and for exports, and `judging` holds it to the `tolerances`. In a worker, `trials` serves the driver's requests with
the measures in `checks`.
`curves` checks a loss curve over `verify.steps`, in both. `loss` says afterwards whether a row that passed may be
recommended.
"""
