"""What consecutive calls of a model gave, and how two such transcripts differ."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bench_runner.models.checking.agreement import Difference
from bench_runner.models.checking.task_measures import task_columns
from bench_runner.models.checking.visibility import layer_of
from bench_runner.portable.outputs import dense, main_output, named_values
from bench_runner.protocol import Compared, Discrepancy

Values = dict[str, list[Tensor]]  # by name, one for each call
_SMALL = 2**14  # Larger gradients are summed over the calls. A small one's sum may cancel to little but rounding.
_NEGLIGIBLE = 1e-2  # of the typical layer's gradient. Below that, a gradient may be all rounding.
_UNDERFLOW = 1e-4  # of the largest layer's. No loss scale keeps both that one and much smaller ones in fp16's range.


def on_host(tensor: Tensor) -> Tensor:
    """A copy, since the model or a CUDA graph may write to its output again."""
    return dense(tensor.detach()).to("cpu", copy=True)


@dataclass
class Transcript:
    outputs: Values = field(default_factory=dict)
    main: str | None = None  # the output that the task is about
    losses: list[Tensor] = field(default_factory=list)
    gradients: Values = field(default_factory=dict)
    buffers: dict[str, Tensor] = field(default_factory=dict)  # in training, after the last call
    draws_random_numbers: bool = False
    is_fp16: bool = False
    is_accumulated: bool = False
    update_error: float | None = None  # of a fused optimizer

    def add_output(self, output: Any, key: str | int | None) -> None:
        main = main_output(output, key)
        for name, value in named_values(output):
            self.outputs.setdefault(name, []).append(on_host(value))
            self.main = name if value is main else self.main

    def add_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        for name, gradient in gradients.items():
            earlier = self.gradients.setdefault(name, [])
            earlier.append(gradient + earlier.pop() if earlier and gradient.numel() > _SMALL else gradient)


def compare_transcripts(ours: Transcript, reference: Transcript, task: str, is_lossy: bool = False) -> Compared:
    """`is_lossy` adds the measures of every task, which a user may judge by."""
    if not any(value.numel() for values in reference.outputs.values() for value in values):
        raise ValueError("The model's result holds no numbers to compare.")
    if any(value.isnan().any() for values in (reference.losses, *reference.outputs.values()) for value in values):
        raise ValueError("Even in eager fp32, the result holds NaN on the verification input.")
    outputs = _by_reference_names(ours.outputs, reference.outputs)
    differences = {
        name: _difference(outputs.get(name), reference.outputs.get(name)) for name in reference.outputs | outputs
    }
    findings = {
        f"output {name}".strip(): _finding("labels" if difference.is_discrete else "output", difference)
        for name, difference in differences.items()
    }
    numbers = [one for one in differences.values() if not one.is_discrete] or list(differences.values())
    if reference.losses:
        loss, gradients = Difference.of(ours.losses, reference.losses), _gradient_differences(ours, reference)
        # A bias's gradient is one long sum, whose rounding in fp32 passes the tolerance and depends on the pieces.
        # Those are then left to their layers' limits.
        summed = (ours.is_accumulated and _gradient_differences(ours, reference, least_axes=2)) or gradients
        whole = sum(summed.values(), Difference())
        findings |= {"loss": _finding("loss", loss), "gradient": _finding("gradient", whole)}
        findings.update([*_layer_findings(gradients, ours, reference), *_buffer_findings(ours, reference)])
        columns = _columns([whole]) | {"loss_error": loss.error, "output_error": max(one.error for one in numbers)}
        if (error := ours.update_error) is not None:
            findings["fused update"] = {"kind": "loss", "error": error, "count": whole.count, "obstacle": None}
            columns["update_error"] = error
    else:
        columns = _columns(numbers)
        if reference.main is not None and not differences[reference.main].obstacle:
            columns |= task_columns(task, outputs[reference.main], reference.outputs[reference.main], is_lossy)
    if is_lossy and reference.main is None:
        raise ValueError("The model's main output could not be told from the others. Name it with model.output.")
    return {"findings": findings, "columns": {name: x for name, x in columns.items() if math.isfinite(x)}}


def _by_reference_names(ours: Values, reference: Values) -> Values:
    """A trace returns a plain tuple for a named one."""
    is_renamed = len(ours) == len(reference) and ours.keys() != reference.keys()
    return dict(zip(reference, ours.values(), strict=True)) if is_renamed else ours


def _difference(ours: list[Tensor] | None, reference: list[Tensor] | None) -> Difference:
    if reference is None:
        return Difference(obstacle="is not among eager fp32's outputs")
    if ours is None or len(ours) != len(reference):
        return Difference(obstacle="is missing" if ours is None else "comes in other calls than eager fp32's")
    return Difference.of(ours, reference)


def _finding(kind: str, difference: Difference) -> Discrepancy:
    return {"kind": kind, "error": difference.error, "count": difference.count, "obstacle": difference.obstacle}


def _gradient_differences(ours: Transcript, reference: Transcript, least_axes: int = 0) -> dict[str, Difference]:
    """By layer, since some, such as a bias's before a norm, are nothing but rounding."""
    layers: dict[str, Difference] = {}
    for name in reference.gradients | ours.gradients:
        mine, theirs = ours.gradients.get(name), reference.gradients.get(name)
        zeros = [torch.zeros_like(gradient) for gradient in mine or theirs or ()]
        layer = layer_of(name)
        if zeros[0].dim() >= least_axes:
            layers[layer] = layers.get(layer, Difference()) + _difference(mine or zeros, theirs or zeros)
    return layers


def _layer_findings(
    layers: dict[str, Difference], ours: Transcript, reference: Transcript
) -> Iterator[tuple[str, Any]]:
    """One vector of all gradients would hide a layer whose own are small."""
    levels = sorted(one.energy / one.count for one in layers.values() if one.energy)
    floor = _NEGLIGIBLE**2 * levels[len(levels) // 2] if levels else 0.0
    floor = max(floor, _UNDERFLOW**2 * levels[-1]) if levels and ours.is_fp16 else floor
    lacking = {layer_of(name) for name, x in reference.gradients.items() if name not in ours.gradients and _any(x)}
    for name, difference in layers.items():
        difference.energy = max(difference.energy, floor * difference.count)
        difference.obstacle = "is missing" if name in lacking else difference.obstacle
        yield f"gradient of {name}", _finding("layer", difference)


def _any(tensors: Iterable[Tensor]) -> bool:
    return any(bool(tensor.any()) for tensor in tensors)


def _buffer_findings(ours: Transcript, reference: Transcript) -> Iterator[tuple[str, Any]]:
    """A layer's together, since a running mean may be next to nothing. Counters go by agreement."""
    layers: dict[str, Difference] = {}
    for name, buffer in reference.buffers.items():
        difference = _difference([ours.buffers[name]] if name in ours.buffers else None, [buffer])
        label = name if difference.is_discrete else layer_of(name)
        layers[label] = layers[label] + difference if label in layers else difference
    return ((f"state of {name}", _finding("state", difference)) for name, difference in layers.items())


def _columns(differences: list[Difference]) -> dict[str, float]:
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
