"""How near two sets of outputs are, in the terms of their task."""

import math
import sys

import torch
from torch import Tensor

from bench_runner.verify.checks.difference import Difference, unmasked

_NEAR_TIE = 0.1
_LEAST_OF_A_CLASS = 20  # labels, for its own agreement to mean something
_SILENCE = 1e-3  # of all stems' level. A stem that is quieter is judged as if it had this one.


def task_columns(task: str, ours: list[Tensor], reference: list[Tensor], has_samples: bool) -> dict[str, float]:
    columns = {}
    if (task == "separation" or has_samples) and (error := Difference.of(ours, reference).error):
        columns["snr_db"] = -20 * math.log10(error)
        if task == "separation" and reference[0].dim() > 2:
            columns["worst_stem_snr_db"] = -20 * math.log10(_worst_stem_error(ours, reference))
    if task == "tokens":
        ours, reference = ([x.movedim(-1, 1) if x.dim() > 2 else x for x in side] for side in (ours, reference))
    may_be_scores = task == "generic" and all(x.dim() == 2 and x.shape[1] > 1 and _are_scores(x) for x in reference)
    if (may_be_scores or task in ("classification", "segmentation", "tokens")) and all(x.numel() for x in reference):
        columns |= _label_columns(ours, reference, has_samples)
    if has_samples:
        columns["cosine_similarity"] = float(torch.cat(list(map(_cosines, ours, reference))).mean())
    return columns


def _worst_stem_error(ours: list[Tensor], reference: list[Tensor]) -> float:
    """Stems lie along the second axis."""
    stems = [
        Difference.of([x[:, stem] for x in ours], [x[:, stem] for x in reference])
        for stem in range(reference[0].shape[1])
    ]
    floor = _SILENCE**2 * sum(stem.energy for stem in stems) / len(stems)
    return max(math.sqrt(stem.squares / max(stem.energy, floor, sys.float_info.min)) for stem in stems)


def _are_scores(x: Tensor) -> bool:
    return x.is_floating_point() and x.dim() > 1


def _label_columns(ours: list[Tensor], reference: list[Tensor], has_samples: bool) -> dict[str, float]:
    mine, theirs = ([_labels(x) for x in side] for side in (ours, reference))
    labels = torch.cat([x.flatten() for x in theirs])
    agrees = near = torch.cat([x.flatten() for x in mine]) == labels
    gap = float(not agrees.all())
    if _are_scores(reference[0]):
        scores = list(map(_with_both_classes, reference))
        gaps = torch.cat(
            [(x.amax(1) - x.gather(1, own[:, None])[:, 0]).flatten() for x, own in zip(scores, mine, strict=True)]
        )
        gap = float(gaps.max()) / max(max(float(unmasked(x).abs().max()) for x in scores), sys.float_info.min)
        # Nearly as high is a share of the best score's usual lead over the mean, which suits logits and probabilities.
        leads = torch.cat([(x.amax(1) - unmasked(x).mean(1)).flatten() for x in scores])
        near = gaps <= _NEAR_TIE * leads.mean()
    columns = {
        "label_agreement": float(agrees.double().mean()),
        "label_gap": min(gap, 1.0),
        "verified_labels": len(labels),
    }
    columns["worst_class_agreement"] = _of_the_worst_class(agrees, labels)
    if has_samples:
        columns["label_agreement_with_ties"] = float(near.double().mean())
        columns["worst_class_agreement_with_ties"] = _of_the_worst_class(near, labels)
        columns["verified_classes"] = len(labels.unique())
    return columns


def _with_both_classes(scores: Tensor) -> Tensor:
    """One logit stands against zero."""
    return torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores


def _labels(x: Tensor) -> Tensor:
    return _with_both_classes(x).argmax(1) if _are_scores(x) else x


def _of_the_worst_class(agrees: Tensor, labels: Tensor) -> float:
    """Each class is forgiven one label, which in a small one would be a large share."""
    _, places, counts = labels.unique(return_inverse=True, return_counts=True)
    right = torch.zeros(len(counts), dtype=torch.float64).index_add_(0, places, agrees.double())
    return min([1.0, *((right + 1) / counts)[counts >= _LEAST_OF_A_CLASS].tolist()])


def _cosines(ours: Tensor, reference: Tensor) -> Tensor:
    """Of each item. Two that are all zeros are alike."""
    mine, theirs = (torch.atleast_2d(unmasked(x)).flatten(1).double() for x in (ours, reference))
    return torch.cosine_similarity(mine, theirs, eps=1e-100).masked_fill((mine == theirs).all(1), 1.0)
