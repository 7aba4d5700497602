"""Turns differences into the findings and columns that a worker reports."""

from collections.abc import Collection, Sequence

from torch import Tensor

from bench_runner.protocol import Discrepancy, FindingKind
from bench_runner.verify.checks.difference import Difference, Obstacle

MISSING = Obstacle("is missing")


def difference_of_calls(candidate: Sequence[Tensor] | None, reference: Sequence[Tensor] | None) -> Difference:
    """Returns the difference of one value over all calls. None stands for a value that a side does not have."""
    if reference is None:
        return Difference(obstacle=Obstacle("is not among eager fp32's outputs"))
    if candidate is None:
        return Difference(obstacle=MISSING)
    if len(candidate) != len(reference):
        return Difference(obstacle=Obstacle("comes in other calls than eager fp32's"))
    return Difference.of(candidate, reference)


def finding_of(kind: FindingKind, difference: Difference) -> Discrepancy:
    finding = Discrepancy(kind=kind, error=difference.error, count=difference.count, obstacle=None)
    if difference.obstacle:
        finding["obstacle"] = difference.obstacle.phrase
        finding["has_nan"] = difference.obstacle.is_nan
    return finding


def error_columns(differences: Collection[Difference]) -> dict[str, float]:
    """Returns the columns that sum the differences up. There are none if any could not be taken."""
    whole = sum(differences, Difference())
    if whole.obstacle or not whole.count:
        return {}
    return {
        "relative_error": max(difference.error for difference in differences),
        "max_abs_diff": whole.largest,
        "mean_abs_diff": whole.absolute / whole.count,
        "output_min": whole.low,
        "output_max": whole.high,
    }
