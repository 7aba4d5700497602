"""Turns the few inspected steps into the mean step of the run, whose times the watcher has measured."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean, median, median_low
from typing import Any

from bench_runner.profiling.layers.costs import OUTSIDE, Cost, InspectedStep, Observed
from bench_runner.profiling.layers.spikes import without_spikes

_SAME_WORK = 0.02  # relative
_LEAST_SEEN = 0.02  # of a layer's time, for its recorded part to stand for the rest
_AMOUNTS = ("time_s", "flops", "bytes", "launches", "calls", "operators")


@dataclass
class _Estimate:
    """One module's costs in a step."""

    costs: list[Cost]
    is_exact: bool  # Nearly all steps do this very work, so only the times are in doubt.


def mean_step(observed: Observed, forward_s: dict[str, float], backward_s: float) -> list[Cost]:
    """Returns costs that add up to each module's forward time, and to the backward time.

    Where steps differ in size, work and time are scaled together, so each layer keeps the rate that was measured.
    """
    estimates = {module: _estimate(observed, module) for module in forward_s}
    outside = _estimate(observed, OUTSIDE)
    outside.is_exact = all(estimate.is_exact for estimate in estimates.values())
    costs = []
    backward = [outside]
    for module, estimate in estimates.items():
        forward_costs = [cost for cost in estimate.costs if not cost.is_backward]
        backward_costs = [cost for cost in estimate.costs if cost.is_backward]
        seen_s = _time_s(forward_costs)
        if not seen_s:
            costs.append(_unseen(module, forward_s[module], is_backward=False))
            continue
        costs += _fitted([_Estimate(forward_costs, estimate.is_exact)], forward_s[module])
        if not estimate.is_exact:
            backward_costs = [_scaled(cost, forward_s[module] / seen_s) for cost in backward_costs]
        backward.append(_Estimate(backward_costs, estimate.is_exact))
    if any(_time_s(estimate.costs) for estimate in backward):
        costs += _fitted(backward, backward_s)
    elif backward_s:
        costs.append(_unseen(OUTSIDE, backward_s, is_backward=True))
    return costs


def _estimate(observed: Observed, module: str) -> _Estimate:
    """The first step is used only for a module that no later inspected step has called."""
    all_costs = without_spikes([_costs_of(step, module) for step in observed.inspected])
    steps = list(zip(observed.inspected, all_costs, strict=True))
    if any(costs for step, costs in steps if step.index > 0):
        steps = [(step, costs) for step, costs in steps if step.index > 0]
    typical = [costs for step, costs in steps if module in step.typical_for]
    if typical:
        usual_flops = median(_flops(costs) for costs in typical)
        alike = [costs for costs in typical if math.isclose(_flops(costs), usual_flops, rel_tol=_SAME_WORK)]
        if 3 * len(alike) >= 2 * len(typical):
            return _Estimate(_median(alike), is_exact=True)
    weights = _weights([step.index for step, _ in steps], observed.steps)
    return _Estimate(_mean([costs for _, costs in steps], weights), is_exact=False)


def _costs_of(step: InspectedStep, module: str) -> list[Cost]:
    """Where the trace was cut short, a layer is taken to have gone on as it began."""
    costs = [cost for cost in step.costs if cost.module == module]
    for unseen in [cost for cost in costs if cost.category == "unseen"]:
        seen = [cost for cost in costs if cost.layer == unseen.layer and not cost.is_backward and cost is not unseen]
        seen_s = _time_s(seen)
        if seen_s > _LEAST_SEEN * unseen.time_s:
            growth = 1 + unseen.time_s / seen_s
            costs = [cost for cost in costs if cost.layer != unseen.layer or cost.is_backward]
            costs += [replace(_scaled(cost, growth), operators=cost.operators * growth) for cost in seen]
    return costs


def _weights(indices: list[int], total: int) -> list[float]:
    """Each inspected step stands for those that are nearest to it."""
    middles = [(before + after + 1) / 2 for before, after in pairwise(indices)]
    edges = [0, *middles, max(total, indices[-1] + 1)]
    return [(edges[index + 1] - edges[index]) / edges[-1] for index in range(len(indices))]


def _aligned(samples: list[list[Cost]]) -> list[tuple[Cost, dict[str, list[float]]]]:
    """Returns each cost with its amounts in all samples, which are zero where a sample lacks it."""
    found: dict[tuple[Any, ...], dict[int, Cost]] = defaultdict(dict)
    for index, costs in enumerate(samples):
        for cost in costs:
            found[cost.key][index] = cost
    aligned = []
    for by_sample in found.values():
        ordered = [by_sample.get(index) for index in range(len(samples))]
        amounts = {name: [getattr(cost, name, 0.0) for cost in ordered] for name in _AMOUNTS}
        aligned.append((next(iter(by_sample.values())), amounts))
    return aligned


def _median(samples: list[list[Cost]]) -> list[Cost]:
    """Of two steps, the faster one is believed."""
    costs = []
    for cost, amounts in _aligned(samples):
        middle: dict[str, Any] = {name: median_low(values) for name, values in amounts.items()}
        if any(middle.values()):
            costs.append(replace(cost, **middle))
    return costs


def _mean(samples: list[list[Cost]], weights: list[float]) -> list[Cost]:
    costs = []
    for cost, amounts in _aligned(samples):
        mean: dict[str, Any] = {name: fmean(values, weights) for name, values in amounts.items()}
        costs.append(replace(cost, **mean))
    return costs


def _fitted(estimates: list[_Estimate], target_s: float) -> list[Cost]:
    """Scales costs to a total time.

    Where the work is known, the most doubtful times give way: first the waits for other ranks, never a GPU's kernels.
    """
    costs = [cost for estimate in estimates for cost in estimate.costs]
    if not all(estimate.is_exact for estimate in estimates):
        factor = target_s / _time_s(costs)
        fitted = []
        for estimate in estimates:
            scale = _retimed if estimate.is_exact else _scaled
            fitted += [scale(cost, factor) for cost in estimate.costs]
        return fitted
    waits = [cost for cost in costs if cost.category == "wait"]
    on_gpu = [cost for cost in costs if cost.device.startswith("cuda")]
    on_host = [cost for cost in costs if cost.category != "wait" and not cost.device.startswith("cuda")]
    missing_s = target_s - _time_s(costs)
    fitted = list(on_gpu)
    for group in (waits, on_host):
        group_s = _time_s(group)
        factor = max(0.0, 1 + missing_s / group_s) if group_s else 1.0
        missing_s -= (factor - 1) * group_s
        fitted += [_retimed(cost, factor) for cost in group]
    return fitted


def _retimed(cost: Cost, factor: float) -> Cost:
    return replace(cost, time_s=cost.time_s * factor)


def _scaled(cost: Cost, factor: float) -> Cost:
    work = replace(cost, flops=cost.flops * factor, bytes=cost.bytes * factor, launches=cost.launches * factor)
    return _retimed(work, factor)


def _unseen(module: str, time_s: float, is_backward: bool) -> Cost:
    return Cost(module=module, name="", kind="", is_backward=is_backward, category="unseen", time_s=time_s)


def _time_s(costs: list[Cost]) -> float:
    return sum(cost.time_s for cost in costs)


def _flops(costs: list[Cost]) -> float:
    return sum(cost.flops for cost in costs)
