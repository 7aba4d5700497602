"""Compares what dropout and its like do in two settings: exactly if both draw the same numbers, and else by amount."""

import math
import statistics
from collections.abc import Iterable, Sequence

from torch import Tensor

from bench_runner.protocol import Randomness
from bench_runner.verify.checks.difference import Difference, unmasked
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs

DRAWS, _KEPT = 8, 3
_ALIKE = 0.1  # of the distance between two draws
_LEAST_CHANGE, _STANDARD_ERRORS = 0.2, 5
_NONE = 1e-9  # a squared relative distance that is only rounding


def summary_of(draws: Iterable[RecordedOutputs]) -> RecordedOutputs:
    """Of calls on one input with other seeds. It keeps the first few, and of the rest only their sizes."""
    summary, before = RecordedOutputs(), dict[str, list[Tensor]]()
    for draw in draws:
        now = {"output": _results(draw), "gradient": _floats(draw.gradients)}
        for name, values in now.items():
            summary.spreads.setdefault(f"size of the {name}", []).append(_energy(values))
            if before and [x.shape for x in values] == [x.shape for x in before[name]]:
                steps = [a - b for a, b in zip(values, before[name], strict=True)]
                summary.spreads.setdefault(f"variance of the {name}", []).append(_energy(steps) / 2)
        is_steady = not before or summary.dropout_calls == draw.dropout_calls  # LayerDrop makes them vary.
        summary.dropout_calls, before = draw.dropout_calls if is_steady else None, now
        if len(summary.draws) < _KEPT:
            summary.draws.append(
                RecordedOutputs(draw.outputs, losses=draw.losses, gradients={} if summary.draws else draw.gradients)
            )
    return summary


def compare_draws(ours: RecordedOutputs, reference: RecordedOutputs) -> Randomness:
    listed, wanted = ours.dropout_calls, reference.dropout_calls
    if listed and wanted and (problem := listed.difference_from(wanted)):
        return {"gradient_error": None, "problem": problem}
    spread = statistics.fmean(reference.spreads.get("variance of the output", [0.0]))
    pairs = [(_results(a), _results(b)) for a, b in zip(ours.draws, reference.draws, strict=True)]
    differences = [Difference.of(a, b) if len(a) == len(b) else Difference(obstacle="differs") for a, b in pairs]
    if spread and all(not one.obstacle and one.squares <= _ALIKE**2 * spread for one in differences):
        mine, theirs = ours.draws[0].gradients, reference.draws[0].gradients
        whole = sum((Difference.of(mine[name], theirs[name]) for name in mine.keys() & theirs.keys()), Difference())
        return {"gradient_error": whole.error, "problem": None}
    for name in sorted(reference.spreads.keys() & ours.spreads.keys(), reverse=True):
        floor = _NONE * statistics.fmean(reference.spreads[name.replace("variance", "size")])
        if _differ(ours.spreads[name], reference.spreads[name], floor):
            ratio = statistics.fmean(ours.spreads[name]) / max(statistics.fmean(reference.spreads[name]), floor)
            return {"gradient_error": None, "problem": f"the {name} is {ratio:.2g} times eager fp32's"}
    return {"gradient_error": None, "problem": None}


def _results(draw: RecordedOutputs) -> list[Tensor]:
    """Of the user's own step only the losses are known."""
    return _floats(draw.outputs) or [loss.float().sum() for loss in draw.losses]


def _floats(values: dict[str, list[Tensor]]) -> list[Tensor]:
    return [unmasked(x).float() for own in values.values() for x in own if x.is_floating_point() or x.is_complex()]


def _energy(tensors: Sequence[Tensor]) -> float:
    return sum(float(x.double().square().sum()) for x in tensors)


def _differ(a: Sequence[float], b: Sequence[float], floor: float) -> bool:
    """By more than chance, and by enough to matter."""
    if min(len(a), len(b)) < 2:
        return False
    low, high = sorted((a, b), key=statistics.fmean)
    if max(low) <= floor:
        return statistics.median(high) > 100 * floor
    error = math.sqrt(statistics.variance(a) / len(a) + statistics.variance(b) / len(b))
    gap = statistics.fmean(high) - statistics.fmean(low)
    return gap > max(_LEAST_CHANGE * statistics.fmean(high), _STANDARD_ERRORS * error)
