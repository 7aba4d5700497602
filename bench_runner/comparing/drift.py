"""How far the times of two stored runs may differ by chance, and which of them say nothing."""

from bench_runner.core.columns import Figures

DEFAULT_DRIFT = 0.3  # which suits a shared virtual machine

_DISTURBANCES = {"cpu_shared": "a shared CPU", "gpu_shared": "a shared GPU", "throttled": "a throttled GPU"}


def disturbance_of(row: Figures) -> str | None:
    return next((cause for column, cause in _DISTURBANCES.items() if row.get(column)), None)
