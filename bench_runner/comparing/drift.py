"""How far the times of two stored runs may differ by chance, and which of them say nothing."""

from bench_runner.core.row import Row

DEFAULT_DRIFT = 0.3  # which suits a shared virtual machine

_DISTURBANCES = {"cpu_shared": "a shared CPU", "gpu_shared": "a shared GPU", "throttled": "a throttled GPU"}


def disturbance_of(row: Row) -> str | None:
    """What disturbed the row's timing, in words. None if nothing did."""
    return next((cause for column, cause in _DISTURBANCES.items() if row.get(column)), None)
