"""Judges a training run against the baseline's, by how far the baseline's replicas stray from it.

A *replica* is the baseline run again. For a setting that rounds differently, its first weights are jittered as that
rounding would, and if the setting draws other dropout masks, so does the replica.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bench_runner.core.errors import BenchError
from bench_runner.verify.curves.curves import DISTANCE, GRADIENT_NORM, LOSS, WEIGHT_NORM, TrainingRun

REPLICAS = 3
# The jitter of a replica's weights, by the type that the setting computes in. None is a setting that changes nothing.
JITTER = {None: 0.0, "fp32": 2.0**-20, "tf32": 2.0**-10, "fp16": 2.0**-10, "bf16": 2.0**-7}
_MARGIN = 5  # times the replicas' spread
_FLOORS = {LOSS: 1, GRADIENT_NORM: 4, DISTANCE: 4, WEIGHT_NORM: 0.1}  # in jitters, of the curve's own size
_EXPLODED = 100  # times the first loss


class CannotProve(BenchError):
    """The baseline is no fit reference."""


@dataclass(frozen=True, kw_only=True)
class CurveVerdict:
    """`asdict` gives its JSON."""

    steps: int  # that were compared
    problem: str | None  # a clause on how the run trains another model, such as `its loss is ...`
    is_exact: bool  # whether each loss is the baseline's, to the bit
    deviation: float  # of the loss from the baseline's, as a share of it: the root mean square over all steps
    spread: float  # the same, for the replica that strays furthest
    losses: list[float]
    baseline_losses: list[float]
    replica_losses: list[list[float]]


def refuse_diverging(baseline: TrainingRun) -> None:
    """Raises CannotProve if the baseline's loss ends as NaN, or explodes."""
    losses = baseline.losses
    fix = "So nothing can be shown to learn the same. Lower its learning rate, or clip its gradients."
    if not math.isfinite(losses[-1]):
        step = next(step for step, loss in enumerate(losses, 1) if not math.isfinite(loss))
        raise CannotProve(f"The baseline itself diverges: its loss is {losses[step - 1]} at step {step}. {fix}")
    finite = [abs(loss) for loss in losses if math.isfinite(loss)]
    first = max(finite[:5])
    last = statistics.median(finite[-5:])
    if last > _EXPLODED * max(first, 1.0):
        raise CannotProve(
            f"The baseline itself diverges: its loss grows from {first:.3g} to {last:.3g} in {len(losses)} steps. {fix}"
        )


def data_difference(run: TrainingRun, baseline: TrainingRun) -> tuple[str, int] | None:
    """Returns the source and the first step in which two runs got other data, within the steps that both took."""
    return min(_data_differences(run, baseline), key=lambda difference: difference[1], default=None)


def judge_curves(
    run: TrainingRun, baseline: TrainingRun, replicas: Sequence[TrainingRun], rounding: str | None
) -> CurveVerdict:
    """`rounding` is a key of JITTER, with which the replicas were made. The steps that all runs took are compared."""
    steps = min(each.steps for each in (run, baseline, *replicas))
    run = run.first(steps)
    baseline = baseline.first(steps)
    replicas = [replica.first(steps) for replica in replicas]
    problems = [_data_problem(run, baseline, replicas)]
    problems += [_curve_problem(name, run, baseline, replicas, JITTER[rounding]) for name in baseline.curves]
    return CurveVerdict(
        steps=steps,
        problem=next(filter(None, problems), None),
        is_exact=run.losses == baseline.losses,
        deviation=_relative_distance(run.losses, baseline.losses),
        spread=max((_relative_distance(replica.losses, baseline.losses) for replica in replicas), default=0.0),
        losses=run.losses,
        baseline_losses=baseline.losses,
        replica_losses=[replica.losses for replica in replicas],
    )


def _data_differences(run: TrainingRun, baseline: TrainingRun) -> Iterator[tuple[str, int]]:
    steps = min(run.steps, baseline.steps)
    ours = run.first(steps).data
    theirs = baseline.first(steps).data
    for source in dict.fromkeys([*theirs, *ours]):
        differing = set(map(tuple, ours.get(source, ()))) ^ set(map(tuple, theirs.get(source, ())))
        if differing:
            yield source, min(step for step, _ in differing)


def _data_problem(run: TrainingRun, baseline: TrainingRun, replicas: Sequence[TrainingRun]) -> str | None:
    """Data that differs in a replica too depends on the model, as in reinforcement learning."""
    excused = {source for replica in replicas for source, _ in _data_differences(replica, baseline)}
    for source, step in sorted(_data_differences(run, baseline), key=lambda difference: difference[1]):
        if source not in excused:
            return f"{source} are not the baseline's, from step {step}"
    return None


def _curve_problem(
    name: str, run: TrainingRun, baseline: TrainingRun, replicas: Sequence[TrainingRun], jitter: float
) -> str | None:
    """Rounding grows as training goes on, so each stretch of steps has its own limit."""
    expected = {step: value for step, value in baseline.curves[name] if math.isfinite(value)}
    actual = dict(run.curves.get(name, ()))
    others = [dict(replica.curves.get(name, ())) for replica in replicas]
    stretches = _stretches([step for step in expected if all(step in curve for curve in (actual, *others))])

    def distance(curve: dict[int, float], steps: list[int]) -> float:
        return _root_mean_square([curve[step] - expected[step] for step in steps])

    spreads = [max((distance(other, steps) for other in others), default=0.0) for steps in stretches]
    for index, steps in enumerate(stretches):
        size = _root_mean_square([expected[step] for step in steps])
        # Runs part at different times, so the next stretch counts too.
        spread = max(spreads[: index + 2])
        deviation = distance(actual, steps)
        if not deviation <= _MARGIN * max(spread, _FLOORS[name] * jitter * size):
            where = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
            return (
                f"its {name} is off by {deviation:.2g} in {where}, where the baseline's is {size:.3g} "
                f"and strays from itself by {spread:.2g}"
            )
    return None


def _stretches(steps: list[int]) -> list[list[int]]:
    """Each is twice as long as the one before."""
    stretches: dict[int, list[int]] = {}
    for step in steps:
        stretches.setdefault(step.bit_length(), []).append(step)
    return list(stretches.values())


def _relative_distance(losses: Sequence[float], baseline: Sequence[float]) -> float:
    pairs = [pair for pair in zip(losses, baseline, strict=True) if math.isfinite(pair[0] - pair[1])]
    size = _root_mean_square([expected for _, expected in pairs])
    return _root_mean_square([actual - expected for actual, expected in pairs]) / (size or 1.0)


def _root_mean_square(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values) or 1)
