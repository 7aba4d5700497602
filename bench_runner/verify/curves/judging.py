"""Judges a training run against the baseline's, by how far the baseline's replicas stray from it.

A *replica* is the baseline run again. For a setting that rounds differently, its first weights are jittered as that
rounding would, and if the setting draws other dropout masks, so does the replica.
"""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from bench_runner.core.errors import BenchError
from bench_runner.core.row import CurvePoint
from bench_runner.verify.curves.curves import DISTANCE, GRADIENT_NORM, GROWTH, LOSS, UPDATE_NORM, TrainingRun

REPLICAS = 3
RUNS = REPLICAS + 2  # with the setting's and the baseline's
# The jitter of a replica's weights, by the type that the setting computes in. None is a setting that changes nothing.
JITTER = {None: 0.0, "fp32": 2.0**-15, "tf32": 2.0**-10, "fp16": 2.0**-10, "bf16": 2.0**-7}
_MARGIN = 5  # times the spread of REPLICAS replicas
# The least spread, in jitters of the curve's size. Rounding goes on in each step, while a replica's jitter may fade.
_FLOORS = {LOSS: 0.25, GRADIENT_NORM: 0.5, UPDATE_NORM: 0.5, DISTANCE: 0.5, GROWTH: 0.5}
_LEAST_GROWTH = 0.05  # of the distance, as the size of a growth that is next to nothing
_LONGEST_STRETCH = 50  # steps
_NEARLY = 0.999
_MOST_POINTS = 300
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

    def points(self) -> list[CurvePoint]:
        """Returns the losses to draw: the means of neighbouring steps, if there are many."""
        width = math.ceil(self.steps / _MOST_POINTS)
        points = []
        for start in range(0, self.steps, width):
            runs = (self.losses, self.baseline_losses, *self.replica_losses)
            means = [sum(losses[start : start + width]) / len(losses[start : start + width]) for losses in runs]
            point = CurvePoint(
                step=min(start + width, self.steps),
                loss=_for_json(means[0]),
                baseline=_for_json(means[1]),
                low=_for_json(min(means[1:])),
                high=_for_json(max(means[1:])),
            )
            points.append(point)
        return points


@dataclass(frozen=True, kw_only=True)
class Stretch:
    """Consecutive steps of one curve. Its figures are means over them."""

    curve: str
    steps: list[int]
    size: float  # of the baseline's values
    deviation: float  # of the run from the baseline
    spread: float  # the deviation of the replica that strays furthest
    limit: float

    @property
    def problem(self) -> str:
        where = f"steps {self.steps[0]} to {self.steps[-1]}"
        if len(self.steps) == 1:
            where = f"step {self.steps[0]}"
        if math.isinf(self.deviation):
            return f"its {self.curve} turns NaN or infinite in {where}, where the baseline's is {self.size:.3g}"
        return (
            f"its {self.curve} is off by {self.deviation:.2g} in {where}, where the baseline's is {self.size:.3g}, "
            f"strays from itself by {self.spread:.2g}, and allows {self.limit:.2g}"
        )


def refuse_diverging(baseline: TrainingRun) -> None:
    """Raises CannotProve if the baseline's loss ends as NaN, or explodes."""
    losses = baseline.losses
    if not losses:
        raise CannotProve("A run took no training step, so there is no loss curve to compare.")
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
    """`rounding` is a key of JITTER, with which the replicas were made. The steps that all runs took are compared.

    Raises CannotProve if the baseline or a replica diverges, since any run would then lie within their spread.
    """
    steps = min(each.steps for each in (run, baseline, *replicas))
    run = run.first(steps)
    baseline = baseline.first(steps)
    replicas = [replica.first(steps) for replica in replicas]
    for reference in (baseline, *replicas):
        refuse_diverging(reference)
    problem = data_problem(run, baseline, replicas) or _curve_problem(run, baseline, replicas, rounding)
    return CurveVerdict(
        steps=steps,
        problem=problem,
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
        our_digests = {(step, digest) for step, digest in ours.get(source, ())}
        their_digests = {(step, digest) for step, digest in theirs.get(source, ())}
        differing = our_digests ^ their_digests
        if differing:
            yield source, min(step for step, _ in differing)


def data_problem(run: TrainingRun, baseline: TrainingRun, replicas: Sequence[TrainingRun]) -> str | None:
    """Describes the first data that is not the baseline's, within the steps that both took.

    Data that differs in a replica too depends on the model, as in reinforcement learning, and does not count.
    """
    excused = {source for replica in replicas for source, _ in _data_differences(replica, baseline)}
    for source, step in sorted(_data_differences(run, baseline), key=lambda difference: difference[1]):
        if source not in excused:
            return f"{source} are not the baseline's, from step {step}"
    return None


def _curve_problem(
    run: TrainingRun, baseline: TrainingRun, replicas: Sequence[TrainingRun], rounding: str | None
) -> str | None:
    """Describes the earliest stretch that lies beyond its limit."""
    if DISTANCE in baseline.curves and DISTANCE not in run.curves:
        return "it updates no weights"
    stretches = compare_stretches(run, baseline, replicas, rounding)
    beyond = [stretch for stretch in stretches if stretch.deviation > stretch.limit]
    if not beyond:
        return None
    return min(beyond, key=lambda stretch: stretch.steps[0]).problem


def compare_stretches(
    run: TrainingRun, baseline: TrainingRun, replicas: Sequence[TrainingRun], rounding: str | None
) -> Iterator[Stretch]:
    """Yields each stretch of each curve. Rounding grows as training goes on, so each has its own limit."""
    if rounding is None and any(replica.curves != baseline.curves for replica in replicas):
        rounding = "fp32"  # The baseline itself rounds differently each time, as a GPU's atomic additions do.
    margin = _MARGIN * max(1, REPLICAS / max(1, len(replicas)))
    distances = dict(baseline.curves.get(DISTANCE, ()))
    for name, curve in baseline.curves.items():
        expected = {step: value for step, value in curve if math.isfinite(value)}
        actual = dict(run.curves.get(name, ()))
        if name == GRADIENT_NORM:
            actual = _without_dips_below_clipping(actual, expected)
        others = [dict(replica.curves.get(name, ())) for replica in replicas]
        stretches = _in_stretches(step for step in expected if all(step in other for other in (actual, *others)))
        sizes = [statistics.fmean(abs(expected[step]) for step in steps) for steps in stretches]
        spreads = [max((_distance(other, expected, steps) for other in others), default=0.0) for steps in stretches]
        for index, steps in enumerate(stretches):
            spread = max(spreads[: index + 2])  # Runs part at different times, so the next stretch counts too.
            # What has fallen far is a difference of values that have not, and has their rounding.
            scale = max(sizes[: index + 1])
            if name == LOSS:  # which is the square of such a difference
                scale = math.sqrt(scale * sizes[index])
            elif name == GROWTH:
                scale = max(scale, _LEAST_GROWTH * distances[steps[-1]])
            yield Stretch(
                curve=name,
                steps=steps,
                size=sizes[index],
                deviation=_distance(actual, expected, steps),
                spread=spread,
                limit=margin * max(spread, _FLOORS[name] * JITTER[rounding] * scale),
            )


def _without_dips_below_clipping(norms: dict[int, float], baseline: dict[int, float]) -> dict[int, float]:
    """Clipped norms have no spread, however far the runs have parted. So a run may fall short of those by chance."""
    ceiling = _NEARLY * max(baseline.values(), default=0.0)
    clipped = [step for step in norms if baseline.get(step, -1.0) >= ceiling]
    return norms | {step: max(norms[step], baseline[step]) for step in clipped}


def _in_stretches(steps: Iterable[int]) -> list[list[int]]:
    """Each stretch is twice as long as the one before, up to the longest. A short rest joins the last."""
    stretches: list[list[int]] = []
    end = 0
    for step in steps:
        if step > end:
            stretches.append([])
            end = step - 1 + min(step, _LONGEST_STRETCH)
        stretches[-1].append(step)
    if len(stretches) > 1 and len(stretches[-1]) < len(stretches[-2]):
        rest = stretches.pop()
        stretches[-1] += rest
    return stretches


def _distance(curve: dict[int, float], baseline: dict[int, float], steps: list[int]) -> float:
    """Returns the mean difference, which one spike moves less than it would the root mean square."""
    distance = sum(abs(curve[step] - baseline[step]) for step in steps) / len(steps)
    return math.inf if math.isnan(distance) else distance


def _for_json(loss: float) -> float | None:
    if math.isfinite(loss):
        return float(f"{loss:.9g}")
    return None


def _relative_distance(losses: Sequence[float], baseline: Sequence[float]) -> float:
    pairs = [pair for pair in zip(losses, baseline, strict=True) if math.isfinite(pair[0] - pair[1])]
    size = _root_mean_square([expected for _, expected in pairs])
    return _root_mean_square([actual - expected for actual, expected in pairs]) / (size or 1.0)


def _root_mean_square(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values) or 1)
