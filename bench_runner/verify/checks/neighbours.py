"""Judges embeddings by what a search among them finds."""

import re

import torch
from torch import Tensor
from torch.nn import functional

from bench_runner.verify.checks.agreement import LEAST_EMBEDDINGS

_NEIGHBOURS = 10  # of each item, but no more than a quarter of all
_MOST_ITEMS = 2048
_TIE = 1e-5  # Two cosines this near are the same to fp32's rounding.
_SAME_ITEM = 1e-9  # Two embeddings whose cosine is this near to 1 are those of one item.
_EMBEDDING_NAME = re.compile("embed|pooler_output|features$")
_SCORES_NAME = re.compile("logit|score|prob")
_USUAL_WIDTHS = range(128, 8192 + 1, 32)  # Few classifiers have such a number of classes.


def are_embeddings(name: str, calls: list[Tensor]) -> bool:
    """Whether an output holds a vector for each item, rather than its scores. Its name says so, or else its form."""
    widths = {x.shape[1:] for x in calls}
    first = calls[0]
    if len(widths) > 1 or first.dim() != 2 or not first.is_floating_point() or first.shape[1] < 2:
        return False
    if _SCORES_NAME.search(name):
        return False
    if _EMBEDDING_NAME.search(name):
        return True
    rows = torch.cat(calls).float()
    if _are_ones(rows.sum(1)) or _are_ones(rows.exp().sum(1)):  # probabilities, or their logarithms
        return False
    return _are_ones(rows.norm(dim=1)) or first.shape[1] in _USUAL_WIDTHS


def _are_ones(x: Tensor) -> bool:
    return bool(((x - 1).abs() < 1e-3).all())


def neighbour_columns(candidate: list[Tensor], reference: list[Tensor]) -> dict[str, float]:
    """Compares each item's nearest neighbours by cosine, among the items of all calls. Too few items give nothing."""
    similarity = _cosines_between_items(reference)
    # Batches are filled up with repeated items, and a copy would be a neighbour that no setting can lose.
    is_first = ~(similarity > 1 - _SAME_ITEM).tril(-1).any(1)
    items = int(is_first.sum())
    if items < LEAST_EMBEDDINGS:
        return {}
    expected = _among_others(similarity, is_first)
    actual = _among_others(_cosines_between_items(candidate), is_first)

    count = min(_NEIGHBOURS, items // 4)
    least_near = expected.topk(count).values[:, -1:]
    gaps = least_near - expected.gather(1, actual.topk(count).indices)
    return {
        "neighbour_agreement": float((gaps <= _TIE).double().mean()),
        "label_gap": min(float(gaps.max()), 1.0),
        "verified_labels": gaps.numel(),
    }


def _cosines_between_items(calls: list[Tensor]) -> Tensor:
    directions = functional.normalize(torch.cat(calls)[:_MOST_ITEMS].double(), eps=1e-100)
    return directions @ directions.T


def _among_others(similarity: Tensor, is_kept: Tensor) -> Tensor:
    """Returns the similarities of the kept items, in which none is its own neighbour."""
    return similarity[is_kept][:, is_kept].fill_diagonal_(-torch.inf)
