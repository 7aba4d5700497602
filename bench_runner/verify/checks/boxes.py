"""Judges a detector by the boxes that its user would keep.

It reads two forms of output: DETR's logits and boxes of a fixed number of queries, and torchvision's boxes, labels and
scores for each picture.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from bench_runner.verify.checks.difference import Difference
from bench_runner.verify.checks.recorded_outputs import Values

_KEPT_SCORE = 0.5  # the default threshold of transformers' pipeline and post-processing
_AT_THRESHOLD = 0.05  # A score may cross the threshold by a change of this much.
_SAME_PLACE = 0.75  # intersection over union, as in COCO's strict measure
_SLACK = 1e-4  # of the largest coordinate. Boxes are enlarged by it, so that one with no area overlaps its like.
_LEAST_BACKGROUND = 0.25  # of the queries, for the last class to mean "no object"
_FEW_CLASSES = 3

Pairs = tuple[Tensor, Tensor]  # the indices of matched detections: the candidate's, and the reference's


@dataclass(frozen=True)
class _Detections:
    """What was found in one picture."""

    corners: Tensor  # left, top, right and bottom
    labels: Tensor
    scores: Tensor

    @property
    def is_kept(self) -> Tensor:
        return self.scores > _KEPT_SCORE


def has_boxes(outputs: Values) -> bool:
    return bool(_query_logits(outputs) or _list_prefixes(outputs))


def box_columns(candidate: Values, reference: Values) -> dict[str, float]:
    """Returns the share of both sides' kept boxes that the other side has too. With no such box, it returns nothing."""
    if not _are_alike(candidate, reference):
        return {}
    logits_name = _query_logits(reference)
    if logits_name:
        has_background = _has_background_class(reference[logits_name])
        found = _from_queries(candidate[logits_name], candidate["pred_boxes"], has_background)
        expected = _from_queries(reference[logits_name], reference["pred_boxes"], has_background)
    else:
        found = [picture for prefix in _list_prefixes(reference) for picture in _from_lists(candidate, prefix)]
        expected = [picture for prefix in _list_prefixes(reference) for picture in _from_lists(reference, prefix)]

    kept = sum(int(picture.is_kept.sum()) for picture in (*found, *expected))
    if not kept:
        return {}
    agreeing = sum(map(_count_agreeing, found, expected))
    return {
        "box_agreement": agreeing / kept,
        "label_gap": float(agreeing < kept),
        "verified_labels": sum(int(picture.is_kept.sum()) for picture in expected),
    }


def in_matching_order(candidate: Values, reference: Values) -> tuple[Values, Values, Difference | None]:
    """Lines lists of detections up, so that they can be subtracted though their lengths or orders differ.

    Returns both sides' outputs with only the detections that both have, and the share that only one side has.
    """
    prefixes = _list_prefixes(reference)
    if not prefixes or not _are_alike(candidate, reference):
        return candidate, reference, None
    candidate = {name: list(calls) for name, calls in candidate.items()}
    reference = {name: list(calls) for name, calls in reference.items()}
    unmatched = Difference(is_discrete=True)
    for prefix in prefixes:
        pictures = zip(_from_lists(candidate, prefix), _from_lists(reference, prefix), strict=True)
        for call, (found, expected) in enumerate(pictures):
            overlaps = _overlaps(found, expected)
            score_changes = (found.scores[:, None] - expected.scores).abs()
            rows, columns = _best_pairs(overlaps / (1 + score_changes))
            _select(candidate, prefix, call, rows)
            _select(reference, prefix, call, columns)
            total = len(found.scores) + len(expected.scores)
            unmatched.count += total
            unmatched.unequal += total - 2 * len(rows)
    return candidate, reference, unmatched


def _select(outputs: Values, prefix: str, call: int, indices: Tensor) -> None:
    """Keeps those detections of one picture, with their masks and keypoints."""
    for name in ("boxes", "labels", "scores", "masks", "keypoints", "keypoints_scores"):
        calls = outputs.get(prefix + name)
        if calls:
            calls[call] = calls[call][indices]


def _are_alike(candidate: Values, reference: Values) -> bool:
    """Whether both sides have detections in the same form, for the same pictures."""
    if candidate.keys() != reference.keys() or any(len(candidate[name]) != len(reference[name]) for name in reference):
        return False
    logits_name = _query_logits(reference)
    if logits_name != _query_logits(candidate) or _list_prefixes(candidate) != _list_prefixes(reference):
        return False
    return not logits_name or [x.shape for x in candidate[logits_name]] == [x.shape for x in reference[logits_name]]


def _query_logits(outputs: Values) -> str | None:
    """Returns the name of the logits that go with `pred_boxes`, if the outputs have both."""
    boxes = outputs.get("pred_boxes")
    if not boxes:
        return None
    for name in ("logits", "pred_logits"):
        logits = outputs.get(name, [])
        if [(*x.shape[:-1], 4) for x in logits if x.dim() == 3] == [x.shape for x in boxes]:
            return name
    return None


def _list_prefixes(outputs: Values) -> list[str]:
    """Returns how the names of each picture's boxes, labels and scores begin, such as `0.`."""
    prefixes = []
    for name, boxes in outputs.items():
        if name.rpartition(".")[2] != "boxes":
            continue
        prefix = name.removesuffix("boxes")
        labels = outputs.get(f"{prefix}labels", [])
        scores = outputs.get(f"{prefix}scores", [])
        box_shapes = [(*x.shape, 4) for x in scores if x.dim() == 1]
        if box_shapes == [x.shape for x in boxes] and [x.shape for x in labels] == [x.shape for x in scores]:
            prefixes.append(prefix)
    return prefixes


def _from_lists(outputs: Values, prefix: str) -> list[_Detections]:
    calls = zip(outputs[f"{prefix}boxes"], outputs[f"{prefix}labels"], outputs[f"{prefix}scores"], strict=True)
    return [_Detections(boxes.double(), labels, scores.double()) for boxes, labels, scores in calls]


def _has_background_class(logits: list[Tensor]) -> bool:
    """Whether the last class means "no object", as in DETR. Its successors have a sigmoid for each class instead."""
    best = [x.flatten(0, 1).max(-1) for x in logits]
    is_last = torch.cat([top.indices == x.shape[-1] - 1 for top, x in zip(best, logits, strict=True)])
    classes = logits[0].shape[-1]
    if classes == 1 or is_last.double().mean() < _LEAST_BACKGROUND:
        return False
    # Among few classes the last one also wins by chance, but a sigmoid's logit is then negative.
    return classes > _FEW_CLASSES or bool(torch.cat([top.values for top in best])[is_last].median() > 0)


def _from_queries(logits: list[Tensor], boxes: list[Tensor], has_background: bool) -> list[_Detections]:
    pictures = []
    for call_logits, call_boxes in zip(logits, boxes, strict=True):
        chances = call_logits.double().sigmoid()
        if has_background:
            chances = call_logits.double().softmax(-1)[..., :-1]
        centres, sizes = call_boxes.double().chunk(2, -1)
        all_corners = torch.cat([centres - sizes / 2, centres + sizes / 2], -1)
        for corners, scores, labels in zip(all_corners, *chances.max(-1), strict=True):
            matters = scores > _KEPT_SCORE - _AT_THRESHOLD
            pictures.append(_Detections(corners[matters], labels[matters], scores[matters]))
    return pictures


def _count_agreeing(found: _Detections, expected: _Detections) -> int:
    """Counts the kept boxes of both sides that have a partner. One just below the threshold is a partner too."""
    kept_in_pair = found.is_kept[:, None].int() + expected.is_kept.int()
    is_at_threshold = (found.scores[:, None] - expected.scores).abs() <= _AT_THRESHOLD
    may_pair = (_overlaps(found, expected) > 0) & ((kept_in_pair == 2) | is_at_threshold)
    gains = kept_in_pair * may_pair
    return int(gains[_best_pairs(gains)].sum())


def _overlaps(found: _Detections, expected: _Detections) -> Tensor:
    """Returns the intersection over union of each pair of boxes, or 0 unless they agree in label and place."""
    slack = _SLACK * max(expected.corners.abs().flatten().tolist(), default=0.0)
    low, high = found.corners[:, None].chunk(2, -1)
    expected_low, expected_high = expected.corners[None].chunk(2, -1)

    def area(start: Tensor, end: Tensor) -> Tensor:
        return (end - start + slack).clamp(min=0).prod(-1)

    shared = area(low.maximum(expected_low), high.minimum(expected_high))
    overlaps = shared / (area(low, high) + area(expected_low, expected_high) - shared)
    agrees = (overlaps >= _SAME_PLACE) & (found.labels[:, None] == expected.labels)
    return torch.where(agrees, overlaps, 0.0)


def _best_pairs(gains: Tensor) -> Pairs:
    """Pairs rows with columns, each at most once, for the largest sum. A pair must gain something."""
    from scipy.optimize import linear_sum_assignment  # which is slow to import

    gains = gains.double().nan_to_num(0.0)
    rows, columns = map(torch.from_numpy, linear_sum_assignment(gains.numpy(), maximize=True))
    is_pair = gains[rows, columns] > 0
    return rows[is_pair], columns[is_pair]
