"""How good a model's outputs are."""

import torch
from torch import Tensor

from bench_runner.models.tasks import IGNORED_LABEL, resized_to_labels

_SILENCE = 1e-7  # which the MDX challenge adds to both energies


def sdr_db(references: Tensor, estimates: Tensor) -> list[float]:
    """For each source of one track, its energy over that of the error."""

    def energy(signal: Tensor) -> Tensor:
        return signal.square().sum(dtype=torch.float64) + _SILENCE

    pairs = zip(references, estimates, strict=True)
    return [float(10 * torch.log10(energy(reference) / energy(reference - estimate))) for reference, estimate in pairs]


def overlap_counts(logits: Tensor, labels: Tensor) -> Tensor:
    """For each class, the pixels in the intersection and in the union of the prediction and the truth."""
    counted = labels != IGNORED_LABEL
    predicted, true = resized_to_labels(logits, labels).argmax(1)[counted], labels[counted]
    right, said, were = (
        torch.bincount(one, minlength=logits.shape[1]) for one in (true[predicted == true], predicted, true)
    )
    return torch.stack([right, said + were - right])
