"""How near two sets of outputs are, in the terms of their task."""

import math
import sys

import torch
from torch import Tensor

from bench_runner.verify.checks.difference import Difference, unmasked

_NEAR_TIE = 0.1
_LEAST_OF_A_CLASS = 20  # labels, for the class's agreement to mean something
_SILENCE = 1e-3  # of all stems' level. A stem that is quieter is judged as if it had this one.


def task_columns(task: str, candidate: list[Tensor], reference: list[Tensor], has_samples: bool) -> dict[str, float]:
    """Returns the measures of the main output, which each side gives once for each call."""
    columns = {}
    if task == "separation" or has_samples:
        error = Difference.of(candidate, reference).error
        if error:
            columns["snr_db"] = -20 * math.log10(error)
            if task == "separation" and reference[0].dim() > 2:
                columns["worst_stem_snr_db"] = -20 * math.log10(_worst_stem_error(candidate, reference))
    if task == "tokens":
        candidate = [_vocabulary_second(x) for x in candidate]
        reference = [_vocabulary_second(x) for x in reference]
    if _has_labels(task, reference):
        columns |= _label_columns(candidate, reference, has_samples)
    if has_samples:
        cosines = [_cosines(actual, expected) for actual, expected in zip(candidate, reference, strict=True)]
        columns["cosine_similarity"] = float(torch.cat(cosines).mean())
    return columns


def _worst_stem_error(candidate: list[Tensor], reference: list[Tensor]) -> float:
    """Returns the largest relative error of a stem. Stems lie along the second axis."""
    stems = [
        Difference.of([x[:, stem] for x in candidate], [x[:, stem] for x in reference])
        for stem in range(reference[0].shape[1])
    ]
    floor = _SILENCE**2 * sum(stem.energy for stem in stems) / len(stems)
    return max(math.sqrt(stem.squares / max(stem.energy, floor, sys.float_info.min)) for stem in stems)


def _vocabulary_second(logits: Tensor) -> Tensor:
    """Moves the vocabulary to where other tasks have their classes."""
    return logits.movedim(-1, 1) if logits.dim() > 2 else logits


def _has_labels(task: str, reference: list[Tensor]) -> bool:
    """Whether the output holds labels or scores. With no task named, a matrix of floats is taken for scores."""
    if not all(x.numel() for x in reference):
        return False
    if task == "generic":
        return all(x.dim() == 2 and x.shape[1] > 1 and _are_scores(x) for x in reference)
    return task in ("classification", "segmentation", "tokens")


def _are_scores(x: Tensor) -> bool:
    return x.is_floating_point() and x.dim() > 1


def _label_columns(candidate: list[Tensor], reference: list[Tensor], has_samples: bool) -> dict[str, float]:
    chosen = [_labels(x) for x in candidate]
    labels = torch.cat([_labels(x).flatten() for x in reference])
    agrees = torch.cat([x.flatten() for x in chosen]) == labels
    if _are_scores(reference[0]):
        gap, is_near = _gaps_to_best_score(chosen, [_with_both_classes(x) for x in reference])
    else:
        gap = float(not agrees.all())
        is_near = agrees
    columns = {
        "label_agreement": float(agrees.double().mean()),
        "label_gap": min(gap, 1.0),
        "verified_labels": len(labels),
        "worst_class_agreement": _worst_class_agreement(agrees, labels),
    }
    if has_samples:
        columns["label_agreement_with_ties"] = float(is_near.double().mean())
        columns["worst_class_agreement_with_ties"] = _worst_class_agreement(is_near, labels)
        columns["verified_classes"] = len(labels.unique())
    return columns


def _gaps_to_best_score(chosen: list[Tensor], scores: list[Tensor]) -> tuple[float, Tensor]:
    """Measures how far below its best class the reference scores the labels that the candidate chose.

    Returns the largest gap as a share of the largest score, and for each label whether it is a near tie.
    """
    gaps_by_call = []
    for x, labels in zip(scores, chosen, strict=True):
        score_of_chosen = x.gather(1, labels[:, None])[:, 0]
        gaps_by_call.append((x.amax(1) - score_of_chosen).flatten())
    gaps = torch.cat(gaps_by_call)
    largest_score = max(float(unmasked(x).abs().max()) for x in scores)
    # Nearly as high is a share of the best score's usual lead over the mean, which suits logits and probabilities.
    leads = torch.cat([(x.amax(1) - unmasked(x).mean(1)).flatten() for x in scores])
    return float(gaps.max()) / max(largest_score, sys.float_info.min), gaps <= _NEAR_TIE * leads.mean()


def _with_both_classes(scores: Tensor) -> Tensor:
    """Sets a single logit against zero."""
    if scores.shape[1] == 1:
        return torch.cat([torch.zeros_like(scores), scores], 1)
    return scores


def _labels(x: Tensor) -> Tensor:
    if _are_scores(x):
        return _with_both_classes(x).argmax(1)
    return x


def _worst_class_agreement(agrees: Tensor, labels: Tensor) -> float:
    """Each class is forgiven one label, which in a small class would be a large share."""
    _, classes, counts = labels.unique(return_inverse=True, return_counts=True)
    right = torch.zeros(len(counts), dtype=torch.float64).index_add_(0, classes, agrees.double())
    agreements = (right + 1) / counts
    return min([1.0, *agreements[counts >= _LEAST_OF_A_CLASS].tolist()])


def _cosines(actual: Tensor, expected: Tensor) -> Tensor:
    """Returns the cosine similarity of each item. Two that are all zeros are alike."""
    actual = _one_row_an_item(actual)
    expected = _one_row_an_item(expected)
    return torch.cosine_similarity(actual, expected, eps=1e-100).masked_fill((actual == expected).all(1), 1.0)


def _one_row_an_item(x: Tensor) -> Tensor:
    rows: Tensor = torch.atleast_2d(unmasked(x))
    return rows.flatten(1).double()
