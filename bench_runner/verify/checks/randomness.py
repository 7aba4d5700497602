"""Compares what dropout and its like do in two settings: exactly if both draw the same numbers, and else by amount."""

import math
import statistics
from collections.abc import Iterable, Sequence

from torch import Tensor

from bench_runner.protocol import Randomness
from bench_runner.verify.checks.difference import Difference, unmasked
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs, Values

DRAWS = 8
_KEPT_DRAWS = 3
_ALIKE = 0.1  # of the distance between two draws
_LEAST_CHANGE = 0.2
_STANDARD_ERRORS = 5
_ONLY_ROUNDING = 1e-9  # a squared relative distance


def summarise_draws(draws: Iterable[RecordedOutputs]) -> RecordedOutputs:
    """Sums up calls on one input with different seeds. It keeps the first few, and of the rest only statistics."""
    summary = RecordedOutputs()
    previous: Values = {}
    for draw in draws:
        current = {"output": _results(draw), "gradient": _floats(draw.gradients)}
        for quantity, tensors in current.items():
            summary.spreads.setdefault(("size", quantity), []).append(_energy(tensors))
            if previous and [x.shape for x in tensors] == [x.shape for x in previous[quantity]]:
                changes = [a - b for a, b in zip(tensors, previous[quantity], strict=True)]
                summary.spreads.setdefault(("variance", quantity), []).append(_energy(changes) / 2)

        is_steady = not previous or summary.dropout_calls == draw.dropout_calls  # LayerDrop makes them vary.
        summary.dropout_calls = draw.dropout_calls if is_steady else None
        if len(summary.draws) < _KEPT_DRAWS:
            gradients = {} if summary.draws else draw.gradients
            summary.draws.append(RecordedOutputs(draw.outputs, losses=draw.losses, gradients=gradients))
        previous = current
    return summary


def compare_draws(candidate: RecordedOutputs, reference: RecordedOutputs) -> Randomness:
    """Compares two results of `summarise_draws`."""
    if candidate.dropout_calls and reference.dropout_calls:
        problem = candidate.dropout_calls.difference_from(reference.dropout_calls)
        if problem:
            return {"gradient_error": None, "problem": problem}
    if not _drew_the_same_numbers(candidate, reference):
        return {"gradient_error": None, "problem": _difference_in_amount(candidate, reference)}
    actual = candidate.draws[0].gradients
    expected = reference.draws[0].gradients
    differences = [Difference.of(actual[name], expected[name]) for name in actual.keys() & expected.keys()]
    return {"gradient_error": sum(differences, Difference()).error, "problem": None}


def _drew_the_same_numbers(candidate: RecordedOutputs, reference: RecordedOutputs) -> bool:
    """Whether each of the candidate's draws is far nearer to the reference's than two draws are to each other."""
    variance = statistics.fmean(reference.spreads.get(("variance", "output"), [0.0]))
    if not variance:
        return False
    for candidate_draw, reference_draw in zip(candidate.draws, reference.draws, strict=True):
        actual = _results(candidate_draw)
        expected = _results(reference_draw)
        if len(actual) != len(expected):
            return False
        difference = Difference.of(actual, expected)
        is_alike = not difference.obstacle and difference.squares <= _ALIKE**2 * variance
        if not is_alike:
            return False
    return True


def _difference_in_amount(candidate: RecordedOutputs, reference: RecordedOutputs) -> str | None:
    """Describes the first statistic that differs. Variances come before sizes, and the output before the gradient."""
    for statistic, quantity in sorted(reference.spreads.keys() & candidate.spreads.keys(), reverse=True):
        actual = candidate.spreads[statistic, quantity]
        expected = reference.spreads[statistic, quantity]
        floor = _ONLY_ROUNDING * statistics.fmean(reference.spreads["size", quantity])
        if _differ(actual, expected, floor):
            ratio = statistics.fmean(actual) / max(statistics.fmean(expected), floor)
            return f"the {statistic} of the {quantity} is {ratio:.2g} times eager fp32's"
    return None


def _differ(a: Sequence[float], b: Sequence[float], floor: float) -> bool:
    """Whether two samples differ by more than chance, and by enough to matter. Values up to `floor` count as zero."""
    if min(len(a), len(b)) < 2:
        return False
    low, high = sorted((a, b), key=statistics.fmean)
    if max(low) <= floor:
        return statistics.median(high) > 100 * floor
    standard_error = math.sqrt(statistics.variance(a) / len(a) + statistics.variance(b) / len(b))
    gap = statistics.fmean(high) - statistics.fmean(low)
    return gap > max(_LEAST_CHANGE * statistics.fmean(high), _STANDARD_ERRORS * standard_error)


def _results(draw: RecordedOutputs) -> list[Tensor]:
    """Returns the outputs, or the losses of the user's own step, whose outputs are not known."""
    return _floats(draw.outputs) or [loss.float().sum() for loss in draw.losses]


def _floats(values: Values) -> list[Tensor]:
    return [unmasked(x).float() for calls in values.values() for x in calls if x.is_floating_point() or x.is_complex()]


def _energy(tensors: Sequence[Tensor]) -> float:
    return sum(float(x.double().square().sum()) for x in tensors)
