"""What `fit` suggests for a training batch that does not fit: mixes of precision, checkpointing and accumulation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bench_runner.backends.spec import EagerSpec
from bench_runner.config.config import Config
from bench_runner.config.planning.model_sources import source_autocast
from bench_runner.config.precision import Autocast
from bench_runner.core.columns import Figures
from bench_runner.devices.processor import computes_in_bf16
from bench_runner.devices.spec import has_tf32, kind_of
from bench_runner.memory.need import Fits
from bench_runner.memory.plans import USERS_STEP, Check, Judge, MemoryPlanner, PredictedPlan, plan_overrides
from bench_runner.memory.prediction import Predictor
from bench_runner.run.workers.process import WorkerFailed


@dataclass(frozen=True)
class Suggestion:
    """A mix with its peak, as an entry of `would_fit` in `fit --format json`."""

    overrides: str  # to append to the command
    predicted_bytes: int
    low_bytes: int
    high_bytes: int
    fits: Fits


class Suggestions(NamedTuple):
    would_fit: list[Suggestion]  # the cheapest first
    smallest: Suggestion | None  # the mix with the smallest peak, if none would fit
    notes: list[str]  # on what was left out


class _Mix(NamedTuple):
    autocast: Autocast | None  # None keeps the config's precision
    predicted: PredictedPlan

    @property
    def costs(self) -> tuple[float, int, bool]:
        """What the mix takes, the dearest first: recomputation, then smaller micro-batches, then other rounding."""
        plan = self.predicted.plan
        return plan.get("checkpointing", 0), plan.get("accumulate", 1), self.autocast is not None

    def adds_to(self, other: "_Mix") -> bool:
        """Whether it has all that the other has, and more."""
        pairs = zip(self.costs, other.costs, strict=True)
        return self.costs != other.costs and all(cost >= others_cost for cost, others_cost in pairs)


def suggest(
    config: Config,
    benchmark: str,
    device: Figures,
    predictor_for: Callable[[Config], Predictor],
    judge: Judge,
    check: Check,
) -> Suggestions:
    """Returns the least mixes that make the config's batch fit on the device that those columns describe."""
    notes = []
    mode_overrides = []
    if not config.optimize.is_eager:
        config = config.model_copy(update={"optimize": EagerSpec(channels_last=config.optimize.channels_last)})
        mode_overrides.append("optimize=channels_last" if config.optimize.channels_last else "optimize=default")
        notes.append("The mixes are for eager mode, since each of their probes would have to be compiled.")

    batch_size = config.batch_size_of(benchmark)
    mixes: list[_Mix] = []
    for autocast in _autocasts_to_try(config, device):
        precision = config.precision.model_copy(update={"autocast": autocast or config.precision.autocast})
        in_precision = config.model_copy(update={"precision": precision})
        planner = MemoryPlanner(in_precision, benchmark, batch_size, predictor_for, judge, check=check)
        mixes += _mixes_of(planner, autocast, notes)
        if mixes and autocast and autocast == source_autocast(config.plain()):
            break  # The model is trained that way, so probes in fp32 would only double the wait.
    notes = list(dict.fromkeys(notes))

    def as_suggestion(mix: _Mix) -> Suggestion:
        plan, prediction, fits = mix.predicted
        overrides = [*mode_overrides, *plan_overrides(plan, benchmark)]
        if mix.autocast:
            overrides.insert(0, f"precision=amp_{mix.autocast}")
        return Suggestion(" ".join(overrides), prediction.bytes, prediction.low_bytes, prediction.high_bytes, fits)

    would_fit = _least_that_fit(mixes)
    if would_fit or not mixes:
        return Suggestions(list(map(as_suggestion, would_fit)), None, notes)
    smallest = min(mixes, key=lambda mix: (mix.predicted.prediction.bytes, mix.costs))
    return Suggestions([], as_suggestion(smallest), notes)


def _autocasts_to_try(config: Config, device: Figures) -> list[Autocast | None]:
    """Returns the mixed precision of the model's own config, or else the device's, and then None for none."""
    configured = source_autocast(config.plain())
    if config.precision.computes_in != "fp32" or configured == "fp32":
        return [None]
    if not kind_of(device["device"]).is_accelerator:
        return ["bf16", None] if computes_in_bf16() else [None]
    if configured:
        return [configured, None]
    return ["bf16" if has_tf32(device) else "fp16", None]  # bf16 came with the same GPUs as TF32.


def _mixes_of(planner: MemoryPlanner, autocast: Autocast | None, notes: list[str]) -> list[_Mix]:
    """Returns all that a planner predicts on its way to the least plans, and adds what it left out to `notes`."""
    try:
        users_step = planner.predict(USERS_STEP)
    except WorkerFailed as failure:
        setting = f"precision=amp_{autocast}" if autocast else "Eager mode"
        notes.append(f"{setting} was not tried. {failure}")
        return []
    if users_step.fits != "yes":
        list(planner.least_of_each_kind())
    notes += planner.hints
    return [_Mix(autocast, predicted) for predicted in (users_step, *planner.predicted)]


def _least_that_fit(mixes: Sequence[_Mix]) -> list[_Mix]:
    """Returns the mixes that surely fit and hold no lesser one that does, the cheapest first."""
    fitting = {mix.costs: mix for mix in mixes if mix.predicted.fits == "yes"}.values()
    least = [mix for mix in fitting if not any(mix.adds_to(other) for other in fitting)]
    return sorted(least, key=lambda mix: mix.costs)
