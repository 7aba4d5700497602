"""The time that a sweep has left, from how long similar rows took."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from bench_runner.config.chunk import Chunk
from bench_runner.config.registry import LAUNCHERS
from bench_runner.core.row import Row
from bench_runner.store.differences import setting

_MOST_GROWTH = 4  # A row tells nothing of one that is more than so many times its size.
_MOST_SIZES = 8  # that are remembered of one kind
_OF_LITTLE_WEIGHT = ("batch_size", "chunk_size", "seed", "threads", "data.workers", "data.prefetch_factor")
_STANDS_IN = {"train": "inference"}  # until the first of its own has ended

Kind = tuple[str, str]  # the benchmark, and the settings


class Forecast:
    """Compiling, pairing or another model can take a hundred times as long, so each kind of row is timed first."""

    def __init__(self, rows: Sequence[Row], varying: Sequence[str]) -> None:
        self._is_queued = any(not LAUNCHERS.spec_or_base(row["config"]["launcher"]["kind"]).runs_here for row in rows)
        keys = [key for key in varying if key not in _OF_LITTLE_WEIGHT]
        self._planned = {
            (row["position"], row["benchmark"]): (
                (row["benchmark"], repr([setting(row, key) for key in keys])),
                _size(row),
            )
            for row in rows
        }
        self._left = Counter(self._planned.values())
        self._took_s: dict[Kind, dict[float, float]] = defaultdict(dict)
        self._worked_s = self._passed_s = 0.0

    def finished(self, row: Row, passed_s: float) -> None:
        """`passed_s` is the time since the sweep began."""
        if (planned := self._planned.pop((row["position"], row["benchmark"]), None)) is None:
            return
        self._left[planned] -= 1
        if not self._left[planned]:
            del self._left[planned]
        if row["elapsed_s"]:
            known = self._took_s[planned[0]]
            known[planned[1]] = (known.pop(planned[1], row["elapsed_s"]) + row["elapsed_s"]) / 2
            if len(known) > _MOST_SIZES:
                del known[next(iter(known))]
            self._worked_s, self._passed_s = self._worked_s + row["elapsed_s"], passed_s

    def left_s(self) -> float | None:
        """From the last result on. None if a row is unlike all that have ended, or the jobs wait in a queue."""
        if self._is_queued or not self._worked_s:
            return None
        total_s = 0.0
        for ((benchmark, settings), size), count in reversed(self._left.items()):
            known = self._took_s[benchmark, settings] or self._took_s[_STANDS_IN.get(benchmark) or benchmark, settings]
            if not known or size > _MOST_GROWTH * max(known):
                return None
            total_s += count * known[min(known, key=lambda other: abs(math.log(other / size)))]
        return total_s * self._passed_s / self._worked_s  # which allows for several GPUs, and for the gaps


def _size(row: Row) -> float:
    """Only comparable within one kind."""
    chunk = Chunk.parse(row["chunk_size"] or 1)
    return float(row["batch_size"] * (chunk.seconds or math.prod(chunk.sides)))
