"""Decides how many warm-up steps, samples and processes a measurement takes."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from bench_runner.config.config import Timing
from bench_runner.timing.statistics import median_uncertainty, median_with_interval

Take = Callable[[int], list[float]]  # runs that many steps, and returns their seconds

LEAST_PROCESSES, MOST_PROCESSES = 3, 10
_BUDGET_SHARES = 5  # One process samples for at most a fifth of the budget, and warms up for as long.
_WINDOW_S = 0.025
_SETTLED, _STILL_FALLING = 0.05, 0.2
_LEAST_ITERATIONS, _ENOUGH_TO_JUDGE, _MOST_ITERATIONS = 3, 10, 10_000
_LEAST_SAMPLING_S = 0.1


@dataclass(frozen=True)
class WarmUp:
    seconds: list[float]  # of every untimed step, the first included
    is_cut_short: bool  # times were still falling when the budget ended it
    step_s: float  # what a step took towards the end


def warm_up(take: Take, timing: Timing, first_steps: list[float], settling_steps: int) -> WarmUp:
    """Takes windows of steps until the medians of two in a row agree."""
    seconds = list(first_steps)
    fixed = settling_steps if timing.warmup == "auto" else timing.warmup
    if fixed > len(seconds):
        seconds += take(fixed - len(seconds))
    if timing.warmup != "auto":
        return WarmUp(seconds, False, min(seconds[-3:]))

    allowed_s = timing.budget_s / _BUDGET_SHARES
    medians, spent_s = [seconds[-1]], 0.0
    while True:
        step_s = max(medians[-1], 1e-6)
        window = take(max(math.ceil(_WINDOW_S / step_s), 3 if 6 * step_s < allowed_s else 1))
        seconds += window
        spent_s += max(sum(window), _WINDOW_S)
        medians.append(statistics.median(window))
        fall = 1 - medians[-1] / step_s
        if len(medians) > 2 and abs(fall) < _SETTLED:
            return WarmUp(seconds, False, min(seconds[-3:]))
        if spent_s >= allowed_s and fall < _STILL_FALLING:
            recent = medians[-4:]
            keeps_falling = len(recent) == 4 and all(b < a * (1 - _SETTLED) for a, b in pairwise(recent))
            return WarmUp(seconds, keeps_falling, min(seconds[-3:]))


def sample(take: Take, timing: Timing, step_s: float, size: int = 1, most: int | None = None) -> None:
    """Samples in the first process until its median is steady. The others take as many, to weigh the same.

    Each of `take`'s values is the mean of `size` steps, and it is asked for no more than `most` of them.
    """
    if timing.iterations != "auto":
        take(timing.iterations)
        return
    allowed_s, step_s = timing.budget_s / _BUDGET_SHARES / size, max(step_s, 1e-6)
    most = min(most or _MOST_ITERATIONS, _MOST_ITERATIONS // size)
    least = _LEAST_ITERATIONS if step_s < timing.budget_s else 1
    wanted = max(_ENOUGH_TO_JUDGE, math.ceil(_LEAST_SAMPLING_S / step_s))
    seconds = take(min(most, max(least, min(wanted, int(allowed_s / step_s)))))
    while len(seconds) < _ENOUGH_TO_JUDGE or median_uncertainty(seconds) > timing.target / 2:
        affordable = int((allowed_s - sum(seconds)) / max(statistics.fmean(seconds), 1e-6))
        count = min(len(seconds), affordable, most - len(seconds))
        if count < 1:
            return
        seconds = seconds + take(count)


def wants_process(processes: Sequence[Sequence[float]], timing: Timing, is_costly: bool) -> bool:
    """Whether to measure in one more process, given the samples of those so far."""
    if timing.processes != "auto":
        return len(processes) < timing.processes
    if len(processes) < LEAST_PROCESSES:
        return True
    if is_costly or len(processes) >= MOST_PROCESSES:  # Each process compiles again, or starts a loader or ranks.
        return False
    median, low, high = median_with_interval(processes)
    assert low is not None and high is not None
    return (high - low) / 2 > timing.target * median and sum(map(sum, processes)) < timing.budget_s
