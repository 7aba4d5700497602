"""The time that a search may take, and what has to be left of it at the end."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from bench_runner.config.variants import step_settings
from bench_runner.core.row import Row
from bench_runner.store import scheduler

# What a confirming run and an export take: so many times what recurs of the probe, and so many of the rival's steps.
_TO_CONFIRM, _TO_EXPORT = (4, 36), (3, 25)
_MOST_FOR_ONE = 0.5  # of what is left. A probe that takes longer could not be confirmed.


class OutOfTime(Exception):
    """A probe was cut off to keep to the budget."""


class Budget:
    def __init__(
        self, limit_s: float | None = None, exports: bool = False, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.limit_s, self._exports, self._clock = limit_s or math.inf, exports, clock
        self._start, self._to_confirm_s, self._to_export_s = clock(), 0.0, 0.0

    def charge(self, earlier: Iterable[Row]) -> None:
        """For what was measured before an interruption, or in other jobs. An array's jobs run side by side."""
        arrays: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for row in earlier:
            job = row["slurm_job_id"] or ""
            arrays[scheduler.array_of(job)][job] += row["elapsed_s"] or 0
        self._start -= sum(max(tasks.values()) for tasks in arrays.values())

    @property
    def spent_s(self) -> float:
        return self._clock() - self._start

    @property
    def left_s(self) -> float:
        return self.limit_s - self.spent_s

    @property
    def for_a_probe_s(self) -> float:
        return min(self.spare_s - self._to_confirm_s, _MOST_FOR_ONE * self.left_s)

    @property
    def spare_s(self) -> float:
        """Once the answer is confirmed."""
        return self.left_s - self._to_export_s

    def can_confirm(self, probe: Row, rival: Row) -> bool:
        return _estimate_s(_TO_CONFIRM, probe, rival) < self.left_s

    def reserve_for(self, leader: Row, rival: Row) -> None:
        needs_no_check = leader is rival and not ("config" in leader and step_settings(leader["config"]))
        self._to_confirm_s = 0 if needs_no_check else _estimate_s(_TO_CONFIRM, leader, rival)
        self._to_export_s = _estimate_s(_TO_EXPORT, leader, rival) * self._exports


def _estimate_s(counts: tuple[float, int], probe: Row, rival: Row) -> float:
    return float(counts[0] * recurring_s(probe) + counts[1] * rival["time_s"])


def recurring_s(row: Row) -> float:
    """What a probe took, less the exporting and quantizing that later ones find done."""
    once_s = (0 if row.get("export_reused") else row.get("export_s") or 0) + (row.get("quantize_s") or 0)
    return float(max(0.0, (row.get("elapsed_s") or 0) - once_s))
