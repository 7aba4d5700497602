"""How near two sets of outputs are, in the terms of their task."""

import math

import torch
from torch import Tensor

from bench_runner.models.checking.agreement import Difference, unmasked

_NEAR_TIE = 0.1


def task_columns(task: str, ours: list[Tensor], reference: list[Tensor], is_lossy: bool) -> dict[str, float]:
    columns = {}
    if (task == "separation" or is_lossy) and (error := Difference.of(ours, reference).error):
        columns["snr_db"] = -20 * math.log10(error)
    if task == "tokens":
        ours, reference = ([x.movedim(-1, 1) if x.dim() > 2 else x for x in side] for side in (ours, reference))
    if task in ("classification", "segmentation", "tokens"):
        mine, theirs = (
            [x.argmax(1) if x.is_floating_point() and x.dim() > 1 else x for x in side] for side in (ours, reference)
        )
        columns["label_agreement"] = 1 - Difference.of(mine, theirs).error
        if is_lossy:
            columns["label_agreement_with_ties"] = _agreement_with_ties(mine, reference, columns["label_agreement"])
            columns["verified_classes"] = len(torch.cat([x.unique() for x in theirs]).unique())
    if is_lossy:
        columns["cosine_similarity"] = float(torch.cat(list(map(_cosines, ours, reference))).mean())
    return columns


def _agreement_with_ties(labels: list[Tensor], scores: list[Tensor], plain: float) -> float:
    """A label also counts as right if the reference scored it nearly as high as its own.

    Nearly is a share of the usual lead of the best score over the mean, so it suits logits and probabilities alike.
    """
    if not (scores[0].is_floating_point() and scores[0].dim() > 1):
        return plain
    leads = torch.cat([(x.amax(1) - unmasked(x).mean(1)).flatten() for x in scores])
    gaps = torch.cat(
        [(x.amax(1) - x.gather(1, own[:, None])[:, 0]).flatten() for x, own in zip(scores, labels, strict=True)]
    )
    return float((gaps <= _NEAR_TIE * leads.mean()).double().mean())


def _cosines(ours: Tensor, reference: Tensor) -> Tensor:
    """Of each item. Two that are all zeros are alike."""
    mine, theirs = (torch.atleast_2d(unmasked(x)).flatten(1).double() for x in (ours, reference))
    return torch.cosine_similarity(mine, theirs, eps=1e-100).masked_fill((mine == theirs).all(1), 1.0)
