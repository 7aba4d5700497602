"""Finds the cheapest form in which an int8 model meets its limits on the calibration samples."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from bench_runner.backends.artifact_cache import name_for
from bench_runner.backends.context import Context, Inputs
from bench_runner.backends.int8.sensitivity import by_sensitivity
from bench_runner.config.config import Config
from bench_runner.core.errors import nearest
from bench_runner.models.state import state_kept
from bench_runner.verify.checks.callables import record_calls
from bench_runner.verify.checks.comparing import compare_outputs
from bench_runner.verify.checks.limits import TaskLimits, limits_of
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs

# The limits must hold with the error enlarged so, if they are also to hold on samples that the search has not seen.
# A count of labels is noisy, and a search would otherwise end at the first lucky try.
_MARGIN = 1.2
_MARGIN_FOR_LABELS = 1.5
_RESOLUTION = 16  # The search ends within this part of the layers.
# A part's output is not what the task is about, and its error adds to the other parts'.
_PART_TOLERANCE = 0.1
_PART_COSINE = 0.995

Trial = Callable[[Collection[str]], Callable[..., Any]]  # returns the model with all but those layers in int8


@dataclass(frozen=True)
class FloatLayers:
    """The layers that an int8 model keeps in float, and how long it took to choose them."""

    float_layers: list[str]  # the most sensitive first
    has_row_scales: bool = False  # whether each row of an activation has a scale of its own
    seconds: float = 0.0
    warning: str | None = None


def is_only_shown(config: Config) -> bool:
    """Whether this is a screening with no limit typed. `tune` cannot choose int8 then, and only shows its gain."""
    verify = config.verify
    return verify.stage == "screen" and not (verify.has_task_limits or verify.tolerance)


@dataclass(frozen=True)
class Int8Search:
    """The search for one model's float layers. A job makes it once, and its other processes read the result.

    The forms are tried from the fastest on: all in int8, then that with a scale for each row, then also float layers.
    """

    config: Config
    context: Context
    module: nn.Module
    name: str  # differs wherever the module, or the sizes that it is quantized for, do
    layers: Sequence[str]
    samples: Callable[[], list[Inputs]]
    trial: Trial
    trial_by_rows: Trial | None = None  # if the quantizer has that form

    def choose(self) -> FloatLayers:
        """Returns the layers that the user named, or else the fewest with which int8 meets its limits."""
        config = self.config
        named_layers = config.precision.float_layers
        known_layers = known(named_layers or [], self.layers, may_lack=self.context.is_part)
        if known_layers:  # as the search would have ended, so that naming its result gives the same model
            return FloatLayers(known_layers, has_row_scales=bool(self.trial_by_rows))
        may_repair = named_layers is None and not is_only_shown(config)
        if not self.layers or not (may_repair or self.trial_by_rows):
            return FloatLayers([])

        def search(_: Path) -> dict[str, Any]:
            return asdict(self._search(may_repair))

        method = (config.optimize.mode, config.precision.quantize, self.context.calibration_name, may_repair)
        judged_by = (self._limits, config.model.task_name, self.context.output_key)
        entry = self.context.job_cache.get(f"repair-{name_for(self.name, method, judged_by)}", search)
        return replace(FloatLayers(**entry.facts), seconds=entry.seconds)

    def _search(self, may_repair: bool) -> FloatLayers:
        if self._passes(self.trial, []):
            return FloatLayers([])
        closest = FloatLayers([], has_row_scales=bool(self.trial_by_rows))
        if not may_repair or (self.trial_by_rows and self._passes(self.trial_by_rows, [])):
            return closest
        ranked = self._ranked_layers()
        count = least_passing(lambda count: self._passes(self.trial_by_rows or self.trial, ranked[:count]), len(ranked))
        if count is None:
            warning = "Keeping its sensitive layers in float did not bring int8 well within its limits, so none is."
            return replace(closest, warning=warning)
        return replace(closest, float_layers=ranked[:count])

    def _passes(self, trial: Trial, float_layers: Sequence[str]) -> bool:
        setting = f"int8 with {len(float_layers)} of {len(self.layers)} layers in float"
        if trial is self.trial_by_rows:
            setting += " and a scale for each row"
        self.context.report(f"trying {setting}")
        margin = _MARGIN
        if float_layers and self._limits.min_agreement:
            margin = _MARGIN_FOR_LABELS
        quantized = _with_error_times(margin, self._record(trial(float_layers)), self._reference)
        task = self.config.model.task_name
        if self.context.is_part:
            task = "generic"
        problem = self._limits.shortfall(compare_outputs(quantized, self._reference, task, has_samples=True))
        print(f"{setting}, at {margin} times its error: {problem or 'within its limits'}")
        return problem is None

    def _ranked_layers(self) -> list[str]:
        """Returns the layers, the most sensitive first. The job's other runtimes and sizes share the ranking."""
        context = self.context
        form = str(self.config.precision.quantize)

        def rank(_: Path) -> dict[str, Any]:
            return {"layers": by_sensitivity(self.module, self.layers, self.samples(), form, context.report)}

        name = name_for(context.name_of(self.module), self.layers, form, context.calibration_name)
        ranked: list[str] = context.job_cache.get(f"sensitivity-{name}", rank).facts["layers"]
        return ranked

    @cached_property
    def _limits(self) -> TaskLimits:
        limits = limits_of(self.config)
        if not self.context.is_part:
            return limits
        return TaskLimits(
            tolerance=min(limits.tolerance, _PART_TOLERANCE),
            min_snr_db=limits.min_snr_db,
            min_cosine=max(limits.min_cosine or 0, _PART_COSINE),
        )

    @cached_property
    def _reference(self) -> RecordedOutputs:
        return self._record(self.module)

    def _record(self, forward: Callable[..., Any]) -> RecordedOutputs:
        with state_kept(self.module):
            return record_calls(forward, self.samples(), self.context.output_key)


def known(named_layers: Sequence[str], layers: Sequence[str], may_lack: bool = False) -> list[str]:
    """Returns those of `precision.float_layers` that are among the layers. Only a model's part may lack some."""
    unknown = [name for name in named_layers if name not in layers]
    if unknown and not may_lack:
        raise ValueError(f"precision.float_layers: there is no layer {unknown[0]}. {nearest(unknown[0], layers)}")
    return [name for name in named_layers if name in layers]


def _with_error_times(factor: float, quantized: RecordedOutputs, reference: RecordedOutputs) -> RecordedOutputs:
    """Enlarges the outputs' difference from the reference, in place."""
    for name, tensors in quantized.outputs.items():
        for x, right in zip(tensors, reference.outputs.get(name, ()), strict=False):
            if x.is_floating_point() and x.shape == right.shape:
                x.add_((x - right).nan_to_num_(0, 0, 0), alpha=factor - 1)
    return quantized


def least_passing(passes: Callable[[int], bool], total: int) -> int | None:
    """Bisects for the least count that passes. All of them in float would be no int8."""
    failing = 0
    passing = total
    resolution = 1  # until a count has passed
    while passing - failing > resolution:
        count = (failing + passing) // 2
        if passes(count):
            passing = count
            resolution = max(1, total // _RESOLUTION)
        else:
            failing = count
    return passing if passing < total else None
