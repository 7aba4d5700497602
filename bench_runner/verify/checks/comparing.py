"""How two transcripts differ."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from bench_runner.protocol import Discrepancy, Findings, OutputComparison
from bench_runner.verify.checks.awkward_inputs import REPEATS, ZEROS
from bench_runner.verify.checks.difference import Difference
from bench_runner.verify.checks.layer_sensitivity import layer_of
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs, Values
from bench_runner.verify.checks.task_measures import task_columns

_NEGLIGIBLE = 1e-2  # of the typical layer's gradient. Below that, a gradient may be all rounding.
_UNDERFLOW = 1e-4  # of the largest layer's. No loss scale keeps both that one and much smaller ones in fp16's range.
_FAINT = 0.1  # of an output's usual size. On an awkward input it may vanish, and then its rounding would seem large.


def compare_outputs(
    ours: RecordedOutputs, reference: RecordedOutputs, task: str, has_samples: bool = False
) -> OutputComparison:
    """`has_samples` adds the measures of every task, which a user may judge by."""
    if not any(value.numel() for values in (reference.losses, *reference.outputs.values()) for value in values):
        raise ValueError("The model's result holds no numbers to compare.")
    if reference.has_nan():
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
        loss, gradients = _loss_difference(ours, reference), _gradient_differences(ours, reference)
        # A bias's gradient is one long sum, whose rounding in fp32 passes the tolerance and depends on the pieces.
        # Those are then left to their layers' limits.
        is_in_pieces = ours.is_accumulated or ours.losses[0].shape != reference.losses[0].shape
        summed = (is_in_pieces and _gradient_differences(ours, reference, least_axes=2)) or gradients
        whole = sum(summed.values(), Difference())
        findings |= {"loss": _finding("loss", loss), "gradient": _finding("gradient", whole)}
        findings.update([*_layer_findings(gradients, ours, reference), *_buffer_findings(ours, reference)])
        columns = _columns([whole]) | {
            "loss_error": loss.error,
            "output_error": max(one.error for one in numbers or [loss]),
        }
        if (error := ours.update_error) is not None:
            findings["update"] = {"kind": "loss", "error": error, "count": whole.count, "obstacle": None}
            columns["update_error"] = error
        if ours.update_rounding is not None:
            columns["update_rounding"] = ours.update_rounding
        if reference.updates:
            findings["update"], of_updates = _update_finding(ours, reference)
            columns |= of_updates
    else:
        columns = _columns(numbers)
        if reference.main is not None and not differences[reference.main].obstacle:
            columns |= task_columns(task, outputs[reference.main], reference.outputs[reference.main], has_samples)
        if any(one.is_discrete and one.unequal for one in differences.values()):
            columns["label_gap"] = 1.0
    for name, awkward in reference.awkward.items():
        if name in ours.awkward:
            findings |= _awkward_findings(name, ours.awkward[name], awkward, differences)
    return {"findings": findings, "columns": {name: x for name, x in columns.items() if math.isfinite(x)}}


def _awkward_findings(
    name: str, ours: RecordedOutputs, reference: RecordedOutputs, usual: dict[str, Difference]
) -> Findings:
    outputs, findings = _by_reference_names(ours.outputs, reference.outputs), {}
    for output in reference.outputs | outputs:
        difference = _difference(outputs.get(output), reference.outputs.get(output))
        if difference.is_discrete and name in (ZEROS, REPEATS):  # which are full of exact ties
            continue
        if output in usual and usual[output].count:
            difference.energy = max(
                difference.energy, _FAINT**2 * usual[output].energy * difference.count / usual[output].count
            )
        findings[f"result {output}".strip() + f" for {name}"] = _finding("awkward", difference)
    if reference.losses:
        whole = sum(_gradient_differences(ours, reference, least_axes=2).values(), Difference())
        findings[f"gradient for {name}"] = _finding("awkward", whole)
    return findings


def _loss_difference(ours: RecordedOutputs, reference: RecordedOutputs) -> Difference:
    """A step that goes through its batch in other pieces has other losses, with the same sum or mean."""
    if ours.losses[0].shape == reference.losses[0].shape:
        return Difference.of(ours.losses, reference.losses)
    candidates = (
        Difference.of(list(map(total, ours.losses)), list(map(total, reference.losses)))
        for total in (torch.sum, torch.mean)
    )
    return min(candidates, key=lambda difference: difference.error)


def _update_finding(ours: RecordedOutputs, reference: RecordedOutputs) -> tuple[Discrepancy, dict[str, float]]:
    """Where the gradient is large. Adam takes a whole step on a tiny one, in a direction that rounding decides."""
    gradients = {name: sum(own[1:], own[0]).abs() for name, own in reference.gradients.items()}
    levels = sorted(float(gradient.square().mean().sqrt()) for gradient in gradients.values() if gradient.numel())
    floor = _NEGLIGIBLE * levels[len(levels) // 2] if levels else 0.0
    difference, rounding = Difference(), Difference()
    for name, gradient in gradients.items():
        if name not in reference.updates:  # It lies outside the model.
            continue
        is_large = gradient >= max(float(gradient.square().mean().sqrt()), floor) * (1 - 1e-6)
        mine, theirs = (side.updates.get(name, torch.zeros_like(gradient))[is_large] for side in (ours, reference))
        difference += Difference.of([mine], [theirs])
        if name in ours.bf16_weights:
            weight, calls = ours.bf16_weights[name][is_large], len(reference.losses)
            rounding += Difference.of([((weight + theirs / calls).bfloat16().float() - weight) * calls], [theirs])
    finding = _finding("update", difference)
    finding["error"] = max(0.0, difference.error - 2 * rounding.error)
    return finding, {"update_error": difference.error} | (
        {"update_rounding": rounding.error} if ours.bf16_weights else {}
    )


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


def _gradient_differences(
    ours: RecordedOutputs, reference: RecordedOutputs, least_axes: int = 0
) -> dict[str, Difference]:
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
    layers: dict[str, Difference], ours: RecordedOutputs, reference: RecordedOutputs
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


def _buffer_findings(ours: RecordedOutputs, reference: RecordedOutputs) -> Iterator[tuple[str, Any]]:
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
