"""What a whole script gains from an export, from runs with and without it."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from bench_runner.core.row import Verdict
from bench_runner.portable.call_counts import Calls
from bench_runner.timing.verdict import Ratio


@dataclass(frozen=True, kw_only=True)
class TimedRun:
    has_finished: bool
    time_s: float  # from the launch to the exit, or to the end of the last call if it was stopped
    calls: int  # of outermost modules
    first_ends_s: list[float]  # from the launch to the end of each of the first calls
    last_end_s: float
    last_loading_call: int  # the index of the last of those that loaded an export
    counts: Calls  # of the export
    left_alone: list[str]  # why it was not applied to a module
    generated: list[str] = field(default_factory=list)  # the digest of the tokens of each call of `generate`


class Pair(NamedTuple):
    plain: TimedRun
    fast: TimedRun

    @property
    def _first_call(self) -> int:
        """The start-up ends with the call that loads the export."""
        return min(self.fast.last_loading_call, len(self.plain.first_ends_s) - 1)

    @property
    def added_startup_s(self) -> float:
        return self.fast.first_ends_s[self._first_call] - self.plain.first_ends_s[self._first_call]

    @property
    def steady_speedup(self) -> float | None:
        """None if no call follows the start-up."""
        first = self._first_call
        if min(self.plain.calls, self.fast.calls) <= first + 1:
            return None
        plain_s, fast_s = ((run.last_end_s - run.first_ends_s[first]) / (run.calls - first - 1) for run in self)
        return plain_s / fast_s


@dataclass(frozen=True, kw_only=True)
class Output:
    """A file that the script writes, or what it prints, under the export against without it."""

    name: str
    is_same: bool | None  # None if that cannot be told
    relative_error: float | None = None  # of its numbers
    detail: str = ""  # how it differs, or why it cannot be told


@dataclass(frozen=True, kw_only=True)
class ScriptClaim:
    """Its fields are the keys of `script` in `tune --format json`."""

    speedup: float  # from the launch to the exit, or to the end of the last of `calls`
    speedup_low: float | None
    speedup_high: float | None
    verdict: Verdict
    pairs: int
    time_s: float
    baseline_time_s: float
    has_finished: bool  # False if each run was stopped after `calls`
    calls: int
    added_startup_s: float
    steady_speedup: float | None  # from the end of the model's first call to that of the last
    fast_calls: int
    original_calls: int
    reasons: dict[str, int]  # for the original calls
    left_alone: list[str]  # why the export was not applied to a module
    outputs: list[Output] = field(default_factory=list)

    @classmethod
    def of(cls, pairs: Sequence[Pair], outputs: list[Output]) -> Self:
        ratio = ratio_of(pairs)
        steady = [pair.steady_speedup for pair in pairs if pair.steady_speedup]
        last = pairs[-1]
        return cls(
            speedup=1 / ratio.estimate,
            speedup_low=ratio.high and 1 / ratio.high,
            speedup_high=ratio.low and 1 / ratio.low,
            verdict=ratio.verdict,
            pairs=len(pairs),
            time_s=statistics.geometric_mean(pair.fast.time_s for pair in pairs),
            baseline_time_s=statistics.geometric_mean(pair.plain.time_s for pair in pairs),
            has_finished=last.plain.has_finished,
            calls=last.plain.calls,
            added_startup_s=statistics.median(pair.added_startup_s for pair in pairs),
            steady_speedup=statistics.geometric_mean(steady) if steady else None,
            fast_calls=last.fast.counts["fast"],
            original_calls=last.fast.counts["original"],
            reasons=last.fast.counts["reasons"],
            left_alone=last.fast.left_alone,
            outputs=outputs,
        )


def ratio_of(pairs: Sequence[Pair]) -> Ratio:
    return Ratio.of_pairs([fast.time_s / plain.time_s for plain, fast in pairs])
