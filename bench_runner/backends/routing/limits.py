"""The error at an untraced size that shows a fault in how a program handles sizes. This module imports no torch.

Whether the program's rounding is acceptable is for the row's check to say, on real calls.
"""

_FAULTS = {"fp32": 1e-3, "tf32": 1e-2, "fp16": 3e-2, "bf16": 1e-1, "int8": 0.5}  # by what it computes in
_TIMES_USUAL = 3  # An error is no fault either if a real call has a third of it.


def error_limit(computes_in: str, usual_error: float) -> float:
    return max(_FAULTS[computes_in], _TIMES_USUAL * usual_error)
