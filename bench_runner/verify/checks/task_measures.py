"""How near two sets of outputs are, in the terms of their task."""

import math
import sys

import torch
from torch import Tensor

from bench_runner.verify.checks.difference import Difference, unmasked
from bench_runner.verify.checks.neighbours import are_embeddings, neighbour_columns

_NEAR_TIE = 0.1
_LEAST_OF_A_CLASS = 20  # labels, for the class's agreement to mean something
_SILENCE = 1e-3  # of all stems' level. A stem that is quieter is judged as if it had this one.


def distance_columns(
    task: str, candidate: list[Tensor], reference: list[Tensor], has_samples: bool
) -> dict[str, float]:
    """Returns how far apart the main output's numbers are. Each side has a tensor for each call."""
    candidate = _with_batch_axis(candidate)
    reference = _with_batch_axis(reference)
    columns = {}
    if task == "separation" or has_samples:
        error = Difference.of(candidate, reference).error
        if error:
            columns["snr_db"] = -20 * math.log10(error)
            if task == "separation" and reference[0].dim() > 2:
                columns["worst_stem_snr_db"] = -20 * math.log10(_worst_stem_error(candidate, reference))
    if has_samples:
        cosines = [_cosines(actual, expected) for actual, expected in zip(candidate, reference, strict=True)]
        columns["cosine_similarity"] = float(torch.cat(cosines).mean())
    return columns


def agreement_columns(
    task: str,
    name: str,
    candidate: list[Tensor],
    reference: list[Tensor],
    attention_masks: list[Tensor | None],
    has_samples: bool,
) -> dict[str, float]:
    """Returns the agreement of the labels or neighbours that follow from the main output, which has that name."""
    if task == "tokens":
        candidate = _real_positions(candidate, attention_masks)
        reference = _real_positions(reference, attention_masks)
    candidate = _with_batch_axis([x for x in candidate if x.numel()])
    reference = _with_batch_axis([x for x in reference if x.numel()])
    if not reference:
        return {}
    if task == "generic" and are_embeddings(name, reference):
        return neighbour_columns(candidate, reference)
    if _has_labels(task, reference):
        return _label_columns(candidate, reference, has_samples)
    return {}


def _with_batch_axis(calls: list[Tensor]) -> list[Tensor]:
    """Gives a batch of one its axis back, where the model has squeezed it."""
    most_axes = max((x.dim() for x in calls), default=0)
    return [x[None] if x.dim() < most_axes else x for x in calls]


def _worst_stem_error(candidate: list[Tensor], reference: list[Tensor]) -> float:
    """Returns the largest relative error of a stem. Stems lie along the second axis."""
    stems = [
        Difference.of([x[:, stem] for x in candidate], [x[:, stem] for x in reference])
        for stem in range(reference[0].shape[1])
    ]
    floor = _SILENCE**2 * sum(stem.energy for stem in stems) / len(stems)
    return max(math.sqrt(stem.squares / max(stem.energy, floor, sys.float_info.min)) for stem in stems)


def _real_positions(calls: list[Tensor], attention_masks: list[Tensor | None]) -> list[Tensor]:
    """Returns each call's scores or labels with a row for each position that is no padding."""
    if len(attention_masks) != len(calls):  # Some calls had another main output.
        attention_masks = [None] * len(calls)
    rows = []
    for x, mask in zip(calls, attention_masks, strict=True):
        if mask is not None and x.dim() > int(x.is_floating_point()) + 1:
            x = x[mask]
        if _are_scores(x):
            rows.append(x.flatten(0, -2))
        else:
            rows.append(x.flatten())
    return rows


def _has_labels(task: str, reference: list[Tensor]) -> bool:
    """Whether the output holds labels or scores. With no task named, a matrix of floats is taken for scores."""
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
