"""The time that a sweep has left, from how long similar rows took."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from bench_runner.config.chunk import Chunk
from bench_runner.config.registry import LAUNCHERS
from bench_runner.core.row import Row
from bench_runner.store.differences import setting

_MAX_GROWTH = 4  # A row tells nothing of one that is more than so many times its size.
_MAX_SIZES = 8  # that are remembered of one kind
# Rows that differ only in these keys are of one kind.
_MINOR_KEYS = ("batch_size", "chunk_size", "seed", "threads", "data.workers", "data.prefetch_factor")
_STAND_INS = {"train": "inference"}  # whose times count for a benchmark until the first of its own has ended


class _Work(NamedTuple):
    """What a row's duration depends on. The benchmark and the settings are its kind."""

    benchmark: str
    settings: str
    size: float  # only comparable within one kind


class Forecast:
    """Estimates a sweep's remaining time.

    Compiling, pairing or another model can take a hundred times as long, so there is no estimate until each kind of
    row has been timed.
    """

    def __init__(self, rows: Sequence[Row], varying: Sequence[str]) -> None:
        self._is_queued = any(not LAUNCHERS.spec_or_base(row["config"]["launcher"]["kind"]).runs_here for row in rows)
        keys = [key for key in varying if key not in _MINOR_KEYS]
        self._planned = {(row["position"], row["benchmark"]): _work_of(row, keys) for row in rows}
        self._left = Counter(self._planned.values())
        self._seconds_by_size: dict[tuple[str, str], dict[float, float]] = defaultdict(dict)  # for each kind
        self._worked_s = 0.0  # the sum of the finished rows' durations
        self._passed_s = 0.0  # the time on the clock that they took

    def finished(self, row: Row, passed_s: float) -> None:
        """Notes a result. `passed_s` is the time since the sweep began."""
        work = self._planned.pop((row["position"], row["benchmark"]), None)
        if work is None:
            return
        self._left[work] -= 1
        if not self._left[work]:
            del self._left[work]
        elapsed_s = row["elapsed_s"]
        if not elapsed_s:
            return
        seconds_by_size = self._seconds_by_size[work.benchmark, work.settings]
        earlier_s = seconds_by_size.pop(work.size, elapsed_s)
        seconds_by_size[work.size] = (earlier_s + elapsed_s) / 2
        if len(seconds_by_size) > _MAX_SIZES:
            oldest = next(iter(seconds_by_size))
            del seconds_by_size[oldest]
        self._worked_s += elapsed_s
        self._passed_s = passed_s

    def left_s(self) -> float | None:
        """The seconds from the last result on. None if a row is unlike all that have ended, or jobs wait in a queue."""
        if self._is_queued or not self._worked_s:
            return None
        total_s = 0.0
        for work, count in reversed(self._left.items()):  # The last rows are the likeliest to have no estimate.
            seconds = self._estimate_s(work)
            if seconds is None:
                return None
            total_s += count * seconds
        return total_s * self._passed_s / self._worked_s  # which allows for several GPUs, and for the gaps

    def _estimate_s(self, work: _Work) -> float | None:
        seconds_by_size = self._seconds_by_size[work.benchmark, work.settings]
        if not seconds_by_size and work.benchmark in _STAND_INS:
            seconds_by_size = self._seconds_by_size[_STAND_INS[work.benchmark], work.settings]
        if not seconds_by_size or work.size > _MAX_GROWTH * max(seconds_by_size):
            return None
        nearest_size = min(seconds_by_size, key=lambda size: abs(math.log(size / work.size)))
        return seconds_by_size[nearest_size]


def _work_of(row: Row, keys: Sequence[str]) -> _Work:
    chunk = Chunk.parse(row["chunk_size"] or 1)
    size = row["batch_size"] * (chunk.seconds or math.prod(chunk.sides))
    return _Work(row["benchmark"], repr([setting(row, key) for key in keys]), float(size))
