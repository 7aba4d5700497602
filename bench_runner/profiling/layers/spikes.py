"""Takes the pauses of a process out of its inspected steps.

When the system or another thread holds a script up, the whole pause falls on whichever layer was running.
"""

from collections import defaultdict
from dataclasses import replace
from statistics import median_low
from typing import Any

from bench_runner.profiling.layers.costs import Cost

_SPIKE = 2  # times the usual


def without_spikes(steps: list[list[Cost]]) -> list[list[Cost]]:
    """Caps each time that is far above the other steps', both as a share of its step and for its amount of work."""
    shares: dict[tuple[Any, ...], list[float]] = defaultdict(list)
    paces_s: dict[tuple[Any, ...], list[float]] = defaultdict(list)
    for costs in steps:
        totals_s = _totals_s(costs)
        for cost in costs:
            if cost.time_s:
                shares[cost.key].append(cost.time_s / totals_s[cost.is_backward])
                paces_s[cost.key].append(cost.time_s / _amount(cost))
    capped = []
    for costs in steps:
        totals_s = _totals_s(costs)
        step = []
        for cost in costs:
            if cost.time_s and len(shares[cost.key]) > 1:
                by_share_s = median_low(shares[cost.key]) * totals_s[cost.is_backward]
                usual_s = max(by_share_s, median_low(paces_s[cost.key]) * _amount(cost))
                if cost.time_s > _SPIKE * usual_s:
                    cost = replace(cost, time_s=usual_s)
            step.append(cost)
        capped.append(step)
    return capped


def _totals_s(costs: list[Cost]) -> dict[bool, float]:
    """Returns the times of the forward and of the backward passes."""
    totals_s = {False: 0.0, True: 0.0}
    for cost in costs:
        totals_s[cost.is_backward] += cost.time_s
    return totals_s


def _amount(cost: Cost) -> float:
    return cost.flops or cost.bytes or cost.operators or cost.calls or 1.0
