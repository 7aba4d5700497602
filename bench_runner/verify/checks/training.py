"""Compares two sides' training steps: their losses, gradients, buffers and updates."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from bench_runner.protocol import Discrepancy, Findings
from bench_runner.verify.checks.difference import Difference
from bench_runner.verify.checks.findings import MISSING, difference_of_calls, error_columns, finding_of
from bench_runner.verify.checks.layer_sensitivity import layer_of
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs

_NEGLIGIBLE = 1e-2  # of the typical layer's gradient. Below that, a gradient may be all rounding.
_UNDERFLOW = 1e-4  # of the largest layer's. No loss scale keeps both that one and much smaller ones in fp16's range.


def compare_training(
    candidate: RecordedOutputs, reference: RecordedOutputs, outputs: Sequence[Difference]
) -> tuple[Findings, dict[str, float]]:
    """Returns the findings and the columns. `outputs` has the differences of the outputs, if those are known."""
    loss = _loss_difference(candidate.losses, reference.losses)
    layers = _gradients_by_layer(candidate, reference)
    summed = layers
    if candidate.is_accumulated or candidate.losses[0].shape != reference.losses[0].shape:
        # A bias's gradient is one long sum, whose rounding in fp32 passes the tolerance and depends on the
        # micro-batches. Biases are then left to their layers' limits.
        summed = _gradients_by_layer(candidate, reference, least_axes=2) or layers
    gradient = sum(summed.values(), Difference())

    findings = {"loss": finding_of("loss", loss), "gradient": finding_of("gradient", gradient)}
    findings |= _layer_findings(layers, candidate, reference)
    findings |= _buffer_findings(candidate, reference)
    columns = error_columns([gradient])
    columns["loss_error"] = loss.error
    columns["output_error"] = max(difference.error for difference in outputs or [loss])

    if candidate.update_error is not None:  # Its kind is the loss's, whose tolerance is never widened.
        findings["update"] = Discrepancy(kind="loss", error=candidate.update_error, count=gradient.count, obstacle=None)
        columns["update_error"] = candidate.update_error
    if candidate.update_rounding is not None:
        columns["update_rounding"] = candidate.update_rounding
    if reference.updates:
        update, rounding = _update_differences(candidate, reference)
        findings["update"] = finding_of("update", update)
        findings["update"]["error"] = max(0.0, update.error - 2 * rounding.error)
        columns["update_error"] = update.error
        if candidate.bf16_weights:
            columns["update_rounding"] = rounding.error
    return findings, columns


def whole_gradient(candidate: RecordedOutputs, reference: RecordedOutputs) -> Difference:
    """Returns the difference of all weight matrices' gradients as one vector. Biases and scales are left out."""
    return sum(_gradients_by_layer(candidate, reference, least_axes=2).values(), Difference())


def _loss_difference(candidate: list[Tensor], reference: list[Tensor]) -> Difference:
    """A step that splits its batch in another way has other losses, with the same sum or mean."""
    if candidate[0].shape == reference[0].shape:
        return Difference.of(candidate, reference)
    reduced = [
        Difference.of([reduce(loss) for loss in candidate], [reduce(loss) for loss in reference])
        for reduce in (torch.sum, torch.mean)
    ]
    return min(reduced, key=lambda difference: difference.error)


def _gradients_by_layer(
    candidate: RecordedOutputs, reference: RecordedOutputs, least_axes: int = 0
) -> dict[str, Difference]:
    """Returns the difference of each layer's gradients together. A gradient that one side lacks counts as zeros.

    Single ones, such as a bias's before a norm, may be nothing but rounding.
    """
    layers: dict[str, Difference] = {}
    for name in reference.gradients | candidate.gradients:
        actual = candidate.gradients.get(name)
        expected = reference.gradients.get(name)
        zeros = [torch.zeros_like(gradient) for gradient in actual or expected or ()]
        if zeros[0].dim() >= least_axes:
            layer = layer_of(name)
            layers[layer] = layers.get(layer, Difference()) + difference_of_calls(actual or zeros, expected or zeros)
    return layers


def _layer_findings(layers: dict[str, Difference], candidate: RecordedOutputs, reference: RecordedOutputs) -> Findings:
    """Returns a finding for each layer. One vector of all gradients would hide a layer whose gradients are small."""
    mean_squares = sorted(layer.energy / layer.count for layer in layers.values() if layer.energy)
    floor = 0.0
    if mean_squares:
        floor = _NEGLIGIBLE**2 * mean_squares[len(mean_squares) // 2]
        if candidate.is_fp16:
            floor = max(floor, _UNDERFLOW**2 * mean_squares[-1])
    lacking = {
        layer_of(name)
        for name, gradients in reference.gradients.items()
        if name not in candidate.gradients and _any_nonzero(gradients)
    }
    findings = {}
    for name, difference in layers.items():
        difference.energy = max(difference.energy, floor * difference.count)
        if name in lacking:
            difference.obstacle = MISSING
        findings[f"gradient of {name}"] = finding_of("layer", difference)
    return findings


def _buffer_findings(candidate: RecordedOutputs, reference: RecordedOutputs) -> Findings:
    """Returns a finding for each layer's buffers together, since a running mean may be next to nothing.

    A counter has a finding of its own, and goes by agreement.
    """
    groups: dict[str, Difference] = {}
    for name, buffer in reference.buffers.items():
        actual = [candidate.buffers[name]] if name in candidate.buffers else None
        difference = difference_of_calls(actual, [buffer])
        group = name if difference.is_discrete else layer_of(name)
        if group in groups:
            difference = groups[group] + difference
        groups[group] = difference
    return {f"state of {name}": finding_of("state", difference) for name, difference in groups.items()}


def _update_differences(candidate: RecordedOutputs, reference: RecordedOutputs) -> tuple[Difference, Difference]:
    """Returns the difference of the weights' updates, and the part that bf16 weights alone would cause.

    Only elements with a large gradient count. Adam takes a whole step on a tiny one, in a direction that rounding
    decides.
    """
    magnitudes = {name: sum(calls[1:], calls[0]).abs() for name, calls in reference.gradients.items()}
    levels = sorted(_root_mean_square(magnitude) for magnitude in magnitudes.values() if magnitude.numel())
    floor = _NEGLIGIBLE * levels[len(levels) // 2] if levels else 0.0
    steps = len(reference.losses)
    difference = Difference()
    rounding = Difference()
    for name, magnitude in magnitudes.items():
        if name not in reference.updates:  # It lies outside the model.
            continue
        is_large = magnitude >= max(_root_mean_square(magnitude), floor) * (1 - 1e-6)
        actual = candidate.updates.get(name, torch.zeros_like(magnitude))[is_large]
        expected = reference.updates[name][is_large]
        difference += Difference.of([actual], [expected])
        if name in candidate.bf16_weights:
            weight = candidate.bf16_weights[name][is_large]
            rounded_step = (weight + expected / steps).bfloat16().float() - weight
            rounding += Difference.of([rounded_step * steps], [expected])
    return difference, rounding


def _root_mean_square(tensor: Tensor) -> float:
    return float(tensor.square().mean().sqrt())


def _any_nonzero(tensors: Iterable[Tensor]) -> bool:
    return any(bool(tensor.any()) for tensor in tensors)
