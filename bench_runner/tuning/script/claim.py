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
    startup_s: float  # to the end of the first call, which loads the export
    cycle_s: float | None  # from the end of one later call to that of the next, on average
    counts: Calls  # of the export
    left_alone: list[str]  # why it was not applied to a module


class Pair(NamedTuple):
    plain: TimedRun
    fast: TimedRun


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
    steady_speedup: float | None  # from the end of the first call to that of the last
    fast_calls: int
    original_calls: int
    reasons: dict[str, int]  # for the original calls
    left_alone: list[str]  # why the export was not applied to a module
    outputs: list[Output] = field(default_factory=list)

    @classmethod
    def of(cls, pairs: Sequence[Pair], outputs: list[Output]) -> Self:
        ratio = ratio_of(pairs)
        cycles = [plain.cycle_s / fast.cycle_s for plain, fast in pairs if plain.cycle_s and fast.cycle_s]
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
            added_startup_s=statistics.median(fast.startup_s - plain.startup_s for plain, fast in pairs),
            steady_speedup=statistics.geometric_mean(cycles) if cycles else None,
            fast_calls=last.fast.counts["fast"],
            original_calls=last.fast.counts["original"],
            reasons=last.fast.counts["reasons"],
            left_alone=last.fast.left_alone,
            outputs=outputs,
        )


def ratio_of(pairs: Sequence[Pair]) -> Ratio:
    return Ratio.of_pairs([fast.time_s / plain.time_s for plain, fast in pairs])
