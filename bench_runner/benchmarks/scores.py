"""How good a model's outputs are."""

import torch
from torch import Tensor

from bench_runner.models.tasks import IGNORED_LABEL, resized_to_labels

_SILENCE = 1e-7  # which the MDX challenge adds to both energies


def sdr_db(references: Tensor, estimates: Tensor) -> list[float]:
    """Returns for each source of one track its energy over that of the error."""

    def energy(signal: Tensor) -> Tensor:
        return signal.square().sum(dtype=torch.float64) + _SILENCE

    pairs = zip(references, estimates, strict=True)
    return [float(10 * torch.log10(energy(reference) / energy(reference - estimate))) for reference, estimate in pairs]


def overlap_counts(logits: Tensor, labels: Tensor) -> Tensor:
    """Returns for each class the pixels in the intersection and in the union of the prediction and the truth."""
    counted = labels != IGNORED_LABEL
    predicted = resized_to_labels(logits, labels).argmax(1)[counted]
    true = labels[counted]

    def by_class(pixels: Tensor) -> Tensor:
        return torch.bincount(pixels, minlength=logits.shape[1])

    intersection = by_class(true[predicted == true])
    union = by_class(predicted) + by_class(true) - intersection
    return torch.stack([intersection, union])
