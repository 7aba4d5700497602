"""Decides how many warm-up steps, samples and processes a measurement takes."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from bench_runner.config.config import Timing
from bench_runner.timing.statistics import median_uncertainty, median_with_interval

Take = Callable[[int], list[float]]  # runs that many steps, and returns their seconds

LEAST_PROCESSES = 3
MOST_PROCESSES = 10
BUDGET_SHARES = 5  # One process samples for at most a fifth of the budget, and warms up for as long.
_WINDOW_S = 0.025
_SETTLED = 0.05  # the change from one window's median to the next, below which the warm-up is over
_STILL_FALLING = 0.2  # the fall above which it goes on even beyond its budget
_LEAST_ITERATIONS = 3
_ENOUGH_TO_JUDGE = 10
_MOST_ITERATIONS = 10_000
_LEAST_SAMPLING_S = 0.1
_SHORTEST_STEP_S = 1e-6


@dataclass(frozen=True)
class WarmUp:
    """The untimed steps of one process."""

    seconds: list[float]  # of each, the first included
    is_cut_short: bool  # times were still falling when the budget ended it
    step_s: float  # what a step took towards the end

    @classmethod
    def of(cls, seconds: list[float], is_cut_short: bool = False) -> "WarmUp":
        return cls(seconds, is_cut_short, step_s=min(seconds[-3:]))


def warm_up(take: Take, timing: Timing, first_steps: list[float], settling_steps: int) -> WarmUp:
    """Takes windows of steps until the medians of two in a row agree."""
    seconds = list(first_steps)
    fixed = settling_steps if timing.warmup == "auto" else timing.warmup
    if fixed > len(seconds):
        seconds += take(fixed - len(seconds))
    if timing.warmup != "auto":
        return WarmUp.of(seconds)

    allowed_s = timing.budget_s / BUDGET_SHARES
    medians = [seconds[-1]]
    spent_s = 0.0
    while True:
        step_s = max(medians[-1], _SHORTEST_STEP_S)
        least_steps = 3 if 6 * step_s < allowed_s else 1  # three, if the budget has room for two such windows
        window = take(max(math.ceil(_WINDOW_S / step_s), least_steps))
        seconds += window
        spent_s += max(sum(window), _WINDOW_S)
        medians.append(statistics.median(window))
        fall = 1 - medians[-1] / step_s
        if len(medians) > 2 and abs(fall) < _SETTLED:
            return WarmUp.of(seconds)
        if spent_s >= allowed_s and fall < _STILL_FALLING:
            return WarmUp.of(seconds, is_cut_short=_keeps_falling(medians))


def _keeps_falling(medians: list[float]) -> bool:
    """Whether each of the last three windows was clearly faster than the one before it."""
    recent = medians[-4:]
    return len(recent) == 4 and all(later < earlier * (1 - _SETTLED) for earlier, later in pairwise(recent))


def sample(take: Take, timing: Timing, step_s: float, round_size: int = 1, most: int | None = None) -> None:
    """Samples in the first process until its median is steady.

    Each of `take`'s values is the mean of `round_size` steps, and it is asked for no more than `most` of them.
    """
    if timing.iterations != "auto":
        take(timing.iterations)
        return
    allowed_s = timing.budget_s / BUDGET_SHARES / round_size
    step_s = max(step_s, _SHORTEST_STEP_S)
    most = min(most or _MOST_ITERATIONS, _MOST_ITERATIONS // round_size)
    least = _LEAST_ITERATIONS if step_s < timing.budget_s else 1
    wanted = max(_ENOUGH_TO_JUDGE, math.ceil(_LEAST_SAMPLING_S / step_s))
    count = max(least, min(wanted, int(allowed_s / step_s)))
    seconds = take(min(most, count))
    while len(seconds) < _ENOUGH_TO_JUDGE or median_uncertainty(seconds) > timing.target / 2:
        affordable = int((allowed_s - sum(seconds)) / max(statistics.fmean(seconds), _SHORTEST_STEP_S))
        count = min(len(seconds), affordable, most - len(seconds))  # It at most doubles the samples.
        if count < 1:
            return
        seconds = seconds + take(count)


def wants_process(processes: Sequence[Sequence[float]], timing: Timing, is_costly: bool) -> bool:
    """Whether to measure in one more process, given the samples of those so far."""
    if timing.processes != "auto":
        return len(processes) < timing.processes
    if len(processes) < LEAST_PROCESSES:
        return True
    if is_costly or len(processes) >= MOST_PROCESSES:
        return False
    median, low, high = median_with_interval(processes)
    assert low is not None and high is not None
    is_too_wide = (high - low) / 2 > timing.target * median
    spent_s = sum(sum(seconds) for seconds in processes)
    return is_too_wide and spent_s < timing.budget_s
