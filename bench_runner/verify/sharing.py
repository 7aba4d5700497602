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
    """A model's parameters and buffers, as one worker leaves them for the next."""

    tensors: dict[str, Tensor]
    parameters: list[str]  # the names of those that are trained


def fitting_weights(
    variant: nn.Module, saved: SavedWeights, original: SavedWeights
) -> tuple[dict[str, Tensor], Overlap]:
    """Returns those of the reference's `saved` tensors that fit the variant, and how far the two models overlap.

    `original` has the reference's weights from before any were replaced by synthetic ones. A buffer, such as a window,
    a mask or a scale, may be just what the variant gets wrong. So a buffer fits only if both had the same anyway.
    """
    is_equal: dict[str, bool] = {}  # for each tensor that both have in one shape
    for name, x in held_tensors(variant).items():
        if name in original.tensors and not (x.is_nested or x.is_meta) and x.shape == original.tensors[name].shape:
            is_equal[name] = torch.equal(dense(x.detach()).cpu(), dense(original.tensors[name]))

    parameters = dict(variant.named_parameters())
    matching = [name for name in parameters if name in is_equal and name in saved.parameters]
    size = sum(weight.numel() for weight in parameters.values())
    overlap = Overlap(
        share=sum(parameters[name].numel() for name in matching) / size if size else 1.0,
        is_whole=len(matching) == len(parameters) == len(saved.parameters),
        differing=sum(not is_equal[name] for name in matching),
    )
    fitting = {name: saved.tensors[name] for name in is_equal if is_equal[name] or name in matching}
    return fitting, overlap


def keep_common_layers(candidate: RecordedOutputs, reference: RecordedOutputs, common: Collection[str]) -> None:
    """Drops the gradients and buffers that only one of the two models has.

    In training, such a layer shows through the loss and the other layers' gradients.
    """
    for recorded in (candidate, reference, *candidate.awkward.values(), *reference.awkward.values()):
        recorded.gradients = {name: gradients for name, gradients in recorded.gradients.items() if name in common}
    reference.buffers = {
        name: buffer
        for name, buffer in reference.buffers.items()
        if name in candidate.buffers and buffer.shape == candidate.buffers[name].shape
    }
