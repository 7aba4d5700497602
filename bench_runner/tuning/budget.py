"""The time that a search may take, and what has to be left of it at the end."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from bench_runner.config.variants import step_settings
from bench_runner.core.row import Row
from bench_runner.store import scheduler
from bench_runner.verify.curves.judging import RUNS

_MOST_FOR_A_PROBE = 0.5  # of what is left. A probe that takes longer could not be confirmed.
_SHARE_FOR_CURVES = 0.15  # of the budget, for the steps of a training answer's loss curves
_FOR_CURVES_S = 120  # where there is no budget
_SHARE_FOR_A_CLAIM = 0.5  # of the spare time. Its pairs may take half as long again as they are given.
_MOST_FOR_A_CLAIM_S = 60
_MOST_CURVE_STEPS = 200
_LEAST_CURVE_STEPS = 4  # Fewer show no more than the check of single steps does.


class OutOfTime(Exception):
    """A probe was cut off to keep to the budget."""


@dataclass(frozen=True)
class _Effort:
    """What a task takes, in multiples of what a setting's probe and the baseline's were measured to take."""

    probes: int
    baseline_probes: int
    exports: int  # of the graph. A check on synthetic weights needs another.
    baseline_steps: int  # for the pairs, if the probe had none

    def seconds(self, probe: Row, baseline: Row) -> float:
        seconds = self.probes * recurring_s(probe) + self.exports * (probe.get("export_s") or 0)
        if probe["speedup"] or probe.get("calls"):
            return float(seconds + self.baseline_probes * recurring_s(baseline))
        return float(seconds + self.baseline_steps * baseline["time_s"])


_CONFIRMING = _Effort(probes=3, baseline_probes=2, exports=1, baseline_steps=36)
_EXPORTING = _Effort(probes=3, baseline_probes=0, exports=0, baseline_steps=25)


class Budget:
    """A clock that starts when it is made, and sets time aside to confirm and export the leader."""

    def __init__(
        self,
        limit_s: float | None = None,
        exports: bool = False,
        clock: Callable[[], float] = time.monotonic,
        grace_s: float = 0.0,
    ) -> None:
        """`grace_s` is time that the command has beyond the limit, which the first confirmation may draw on."""
        self._grace_s = grace_s
        self.limit_s = limit_s or math.inf
        self._exports = exports
        self._clock = clock
        self._start = clock()
        self._to_confirm_s = 0.0
        self._to_export_s = 0.0
        self._allowance_s = math.inf
        self._has_answer = False

    def charge_s(self, seconds: float) -> None:
        """Counts time from before the clock was made."""
        self._start -= seconds

    def charge(self, earlier: Iterable[Row]) -> None:
        """Counts what was measured before an interruption, or in other jobs. An array's jobs ran side by side."""
        seconds_by_array: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for row in earlier:
            job = row["slurm_job_id"] or ""
            seconds_by_array[scheduler.array_of(job)][job] += row["elapsed_s"] or 0
        self.charge_s(sum(max(seconds_by_job.values()) for seconds_by_job in seconds_by_array.values()))

    @property
    def spent_s(self) -> float:
        return self._clock() - self._start

    @property
    def left_s(self) -> float:
        return self.limit_s - self.spent_s

    @property
    def spare_s(self) -> float:
        """The time that is left beside the export's."""
        return self.left_s - self._to_export_s

    @property
    def for_probes_s(self) -> float:
        """The time for all further probes."""
        return self.spare_s - self._to_confirm_s

    @property
    def for_a_probe_s(self) -> float:
        """The time that the next probe may take."""
        allowed_s = min(self.for_probes_s, self._allowance_s)
        if self._has_answer:
            return allowed_s
        return min(allowed_s, _MOST_FOR_A_PROBE * self.left_s)

    @property
    def for_confirming_s(self) -> float:
        """The time that a confirmation may take. The first answer matters more than an export that ends in time."""
        if self._has_answer:
            return self.spare_s
        return self.left_s + self._grace_s

    @property
    def for_a_claim_s(self) -> float:
        """The time for which the export may be paired with the original, out of what the search has left."""
        return min(_MOST_FOR_A_CLAIM_S, _SHARE_FOR_A_CLAIM * self.spare_s)

    @contextmanager
    def allowing(self, allowance_s: float) -> Iterator[None]:
        """Within the block, no probe gets more time than that."""
        self._allowance_s = allowance_s
        try:
            yield
        finally:
            self._allowance_s = math.inf

    def can_confirm(self, probe: Row, baseline: Row) -> bool:
        return self._confirming_s(probe, baseline) < self.for_confirming_s

    def curve_steps(self, probe: Row, baseline: Row) -> int | None:
        """Returns the steps over which the loss curve of a probe's setting can be checked, if it trains."""
        if probe.get("benchmark") != "train":
            return None
        step_s = RUNS * _slower_step_s(probe, baseline)
        if math.isinf(self.limit_s):
            steps = max(_LEAST_CURVE_STEPS, int(_FOR_CURVES_S / step_s))
        else:
            steps = int(_SHARE_FOR_CURVES * self.limit_s / step_s)
        if steps < _LEAST_CURVE_STEPS:
            return None
        return min(steps, _MOST_CURVE_STEPS)

    def _confirming_s(self, probe: Row, baseline: Row) -> float:
        seconds = _CONFIRMING.seconds(probe, baseline)
        steps = self.curve_steps(probe, baseline)
        if steps:  # Its workers start in about the time of the baseline's probe.
            seconds += RUNS * steps * _slower_step_s(probe, baseline) + recurring_s(baseline)
        return seconds

    def reserve_for(self, leader: Row, baseline: Row) -> None:
        """Sets aside the time to confirm and export the leader, in place of an earlier leader's."""
        needs_confirming = leader is not baseline or step_settings(leader["config"])
        self._to_confirm_s = self._confirming_s(leader, baseline) if needs_confirming else 0
        if self._exports:
            self._to_export_s = _EXPORTING.seconds(leader, baseline)

    def note_answer(self) -> None:
        """Frees all that was held back to get an answer, but for its export."""
        self._has_answer = True
        self._to_confirm_s = 0.0


def _slower_step_s(probe: Row, baseline: Row) -> float:
    """Returns about the time of a step at the probe's size, in the slower of the two settings."""
    return float(max(probe["time_s"] * max(1, probe["speedup"] or 1), baseline["time_s"]))


def recurring_s(row: Row) -> float:
    """Returns what a probe took, less the exporting and quantizing that later probes find done."""
    once_s = row.get("quantize_s") or 0
    if not row.get("export_reused"):
        once_s += row.get("export_s") or 0
    return float(max(0.0, (row.get("elapsed_s") or 0) - once_s))
