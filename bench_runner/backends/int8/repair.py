"""Finds the fewest layers to keep in float for an int8 model to meet its limits on the calibration samples."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from bench_runner.backends.context import Context, Inputs
from bench_runner.backends.int8.sensitivity import by_sensitivity
from bench_runner.config.config import Config
from bench_runner.core.errors import nearest
from bench_runner.models.state import state_kept
from bench_runner.verify.checks.callables import record_calls
from bench_runner.verify.checks.comparing import compare_outputs
from bench_runner.verify.checks.limits import limits_of
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs

# The limits must hold with the error enlarged so, if they are also to hold on samples that the search has not seen.
# A count of labels is noisy, and a search would otherwise end at the first lucky try.
_MARGIN = 1.2
_MARGIN_FOR_LABELS = 1.5
_RESOLUTION = 32  # The search ends within this part of the layers.


@dataclass(frozen=True)
class FloatLayers:
    """The layers that an int8 model keeps in float, and how long it took to choose them."""

    float_layers: list[str]  # the most sensitive first
    seconds: float = 0.0
    warning: str | None = None


def choose_float_layers(
    config: Config,
    context: Context,
    module: nn.Module,
    layers: Sequence[str],
    trial: Callable[[Collection[str]], Callable[..., Any]],
    samples: Callable[[], list[Inputs]],
) -> FloatLayers:
    """The layers that the user named, or else the fewest with which int8 meets its limits.

    `trial` quantizes all but the given layers. A measurement's first process searches, and the others read its result.
    """
    named_layers = config.precision.float_layers
    if named_layers is not None:
        unknown = [name for name in named_layers if name not in layers]
        if unknown and not context.is_part:
            raise ValueError(f"precision.float_layers: there is no layer {unknown[0]}. {nearest(unknown[0], layers)}")
        return FloatLayers([name for name in named_layers if name in layers])

    def record(forward: Callable[..., Any]) -> RecordedOutputs:
        with state_kept(module):
            return record_calls(forward, samples(), context.output_key)

    def search(_: Path) -> dict[str, Any]:
        reference = record(module)
        limits = limits_of(config)

        def passes(float_layers: Sequence[str]) -> bool:
            margin = _MARGIN_FOR_LABELS if float_layers and limits.min_agreement else _MARGIN
            quantized = _with_error_times(margin, record(trial(float_layers)), reference)
            problem = limits.shortfall(compare_outputs(quantized, reference, config.model.task_name, has_samples=True))
            setting = f"int8 with {len(float_layers)} of {len(layers)} layers in float, and {margin} times its error"
            print(f"{setting}: {problem or 'within its limits'}")
            return problem is None

        if not layers or passes([]):
            return {"float_layers": []}
        ranked = by_sensitivity(module, layers, samples(), config.precision.quantize == "int8")
        count = _least(lambda count: passes(ranked[:count]), len(ranked))
        if count is None:
            warning = "Keeping its sensitive layers in float did not bring int8 well within its limits, so none is."
            return {"float_layers": [], "warning": warning}
        return {"float_layers": ranked[:count]}

    entry = context.measurement_cache.get(f"repair-{context.name_of(module)}", search)
    return FloatLayers(**entry.facts, seconds=entry.seconds)


def _with_error_times(factor: float, quantized: RecordedOutputs, reference: RecordedOutputs) -> RecordedOutputs:
    """Enlarges the outputs' difference from the reference, in place."""
    for name, tensors in quantized.outputs.items():
        for x, right in zip(tensors, reference.outputs.get(name, ()), strict=False):
            if x.is_floating_point() and x.shape == right.shape:
                x.add_((x - right).nan_to_num_(0, 0, 0), alpha=factor - 1)
    return quantized


def _least(passes: Callable[[int], bool], total: int) -> int | None:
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
