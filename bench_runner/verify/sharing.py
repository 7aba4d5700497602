"""What a variant of a model has in common with the model that it is checked against."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bench_runner.models.state import held_tensors
from bench_runner.portable.outputs import dense
from bench_runner.protocol import Overlap
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs


@dataclass(frozen=True)
class SavedWeights:
    tensors: dict[str, Tensor]
    parameters: list[str]  # the names of those that are trained


def fitting_weights(module: nn.Module, saved: SavedWeights, own: SavedWeights) -> tuple[dict[str, Tensor], Overlap]:
    """`own` are the other model's weights from before any were made up.

    A buffer, such as a window, a mask or a scale, may be just what the variant gets wrong. So one fits only if the
    two models had the same anyway.
    """
    parameters = dict(module.named_parameters())
    alike = {
        name: torch.equal(dense(x.detach()).cpu(), dense(own.tensors[name]))
        for name, x in held_tensors(module).items()
        if name in own.tensors and not (x.is_nested or x.is_meta) and x.shape == own.tensors[name].shape
    }
    matching = [name for name in parameters if name in alike and name in saved.parameters]
    size = sum(weight.numel() for weight in parameters.values())
    overlap = Overlap(
        share=sum(parameters[name].numel() for name in matching) / size if size else 1.0,
        is_whole=len(matching) == len(parameters) == len(saved.parameters),
        differing=sum(not alike[name] for name in matching),
    )
    return {name: saved.tensors[name] for name in alike if alike[name] or name in matching}, overlap


def keep_common_layers(ours: RecordedOutputs, reference: RecordedOutputs, common: Collection[str]) -> None:
    """In training, a layer that only one of them has shows through the loss and the other layers' gradients."""
    for side in (ours, reference, *ours.awkward.values(), *reference.awkward.values()):
        side.gradients = {name: own for name, own in side.gradients.items() if name in common}
    reference.buffers = {
        name: own
        for name, own in reference.buffers.items()
        if name in ours.buffers and own.shape == ours.buffers[name].shape
    }
