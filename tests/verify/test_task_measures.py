"""The measures of each task, on calls of different shapes."""

import math

import pytest
import torch
from torch.nn import functional

from bench_runner.verify.checks.agreement import agreement_of
from bench_runner.verify.checks.comparing import compare_outputs
from bench_runner.verify.checks.limits import limits_of
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs
from bench_runner.verify.judging import judge
from bench_runner.verify.loss import objection_to
from tests.fake_workers import sweep_in_process
from tests.harness import ROOT, config_of

pytestmark = pytest.mark.quick
T = torch.tensor
ANY_MODEL = ["model=custom", f"model.target={ROOT}/tests/verify/lossy_models.py:Colours", "model.input=[batch,3,8,8]"]


def compare(candidate, reference, task="generic", inputs=None):
    """Each side is a list of the calls' outputs."""
    records = RecordedOutputs(), RecordedOutputs()
    for record, outputs in zip(records, (candidate, reference), strict=True):
        for call, output in enumerate(outputs):
            record.add_output(output, None, inputs[call] if inputs else ())
    return compare_outputs(*records, task, has_samples=True)


def failures(compared, tolerance=1e-4):
    return judge(compared["findings"], tolerance, False, (), repeat=dict, jittered=None).failed


def shortfall(compared, *overrides):
    return limits_of(config_of(*ANY_MODEL, "precision=int8_dynamic", *overrides)).shortfall(compared)


# Calls of different shapes


def test_an_error_in_one_small_call_does_not_vanish_among_large_ones():
    reference = [torch.ones(32, 500, 3)] * 40 + [torch.ones(1, 1, 3)]
    compared = compare([*reference[:-1], reference[-1] * 1.05], reference)
    assert compared["columns"]["relative_error"] < 1e-4
    assert compared["columns"]["worst_call_error"] == pytest.approx(0.05, rel=1e-4)
    assert failures(compared) == ["output of the worst call"]
    assert shortfall(compared, "verify.tolerance=1e-3") is None


def test_a_call_whose_output_is_faint_by_chance_is_no_failure():
    reference = [T([[3.0, -3.0]])] * 20 + [T([[1e-4, -1e-4]])]
    assert failures(compare([x + 1e-5 for x in reference], reference, "classification")) == []


def test_wrong_indices_in_one_small_call_count():
    reference = [torch.arange(100_000), torch.arange(6)]
    assert failures(compare([reference[0], reference[1] + 1], reference)) == ["output of the worst call"]


def test_labels_are_counted_over_all_calls_also_where_a_batch_of_one_is_squeezed():
    reference = [T([[2.0, 0, 0], [0, 2, 0], [0, 0, 2]]), T([2.0, 0, 0]), torch.empty(0, 3)]
    columns = compare([reference[0], T([0.0, 2, 0]), reference[2]], reference, "classification")["columns"]
    assert (columns["label_agreement"], columns["verified_labels"]) == (0.75, 4)


def test_pixels_are_counted_over_pictures_of_different_sizes():
    reference = [functional.one_hot(torch.zeros(1, *size).long(), 3).movedim(-1, 1) * 1.0 for size in ((2, 3), (1, 2))]
    columns = compare([reference[0], reference[1].flip(1)], reference, "segmentation")["columns"]
    assert columns["label_agreement"] == 0.75


@pytest.mark.parametrize("as_output", [lambda labels: functional.one_hot(labels, 7).float(), lambda labels: labels])
def test_padded_positions_are_no_labels(as_output):
    masks = [T([[1, 1, 1, 1], [1, 1, 0, 0]]), T([[0, 1, 1]])]
    inputs = [(mask + 5, torch.zeros_like(mask), mask) for mask in masks]
    reference = [T([[1, 2, 3, 4], [1, 2, 0, 0]]), T([[0, 5, 6]])]
    candidate = [T([[1, 2, 3, 4], [1, 6, 3, 3]]), T([[3, 5, 6]])]
    columns = compare(list(map(as_output, candidate)), list(map(as_output, reference)), "tokens", inputs)["columns"]
    assert (columns["label_agreement"], columns["verified_labels"]) == (7 / 8, 8)


# Embeddings


def clusters(width=16):
    """Four groups of eleven, so that an item's ten neighbours are the rest of its group."""
    noise = 0.01 * torch.randn(44, width, generator=torch.Generator().manual_seed(0))
    return functional.normalize(torch.eye(width)[:4].repeat_interleave(11, 0) + noise)


def in_calls(embeddings):
    return list(embeddings.tensor_split([1, 2, 7, 30]))


def test_neighbours_are_found_across_calls():
    reference = clusters()
    candidate = reference.clone()
    candidate[[0, 11]] = reference[[11, 0]]  # Both lose all ten, and the twenty others of their groups one each.
    compared = compare(in_calls(candidate), in_calls(reference))
    assert compared["columns"]["neighbour_agreement"] == pytest.approx(1 - 40 / 440)
    assert "label_agreement" not in compared["columns"]
    assert compared["columns"]["cosine_similarity"] < 0.99

    assert shortfall(compared, "verify.tolerance=1", "verify.min_agreement=0.9") is None
    assert "neighbours" in shortfall(compared, "verify.tolerance=1", "verify.min_agreement=0.95")


def test_int8_holds_an_embedder_to_its_neighbours_rather_than_to_the_cosine():
    reference = clusters()
    shifted = compare([reference + 0.05], [reference])
    assert shifted["columns"]["cosine_similarity"] < 0.99 and shortfall(shifted) is None
    assert "cosine" in shortfall(shifted, "verify.min_cosine=0.99")

    alike = functional.normalize(reference + 10)
    shuffled = compare([alike[torch.arange(44) * 13 % 44]], [alike])
    assert shuffled["columns"]["cosine_similarity"] > 0.99 and "neighbours" in shortfall(shuffled)


def test_neighbours_that_tie_may_change_places():
    reference = torch.eye(30)
    candidate = reference + 1e-7 * torch.randn(30, 30, generator=torch.Generator().manual_seed(0))
    assert compare([-candidate], [-reference])["columns"]["neighbour_agreement"] == 1


def test_repeated_items_are_not_enough_for_neighbours():
    compared = compare([clusters()[:10]] * 5, [clusters()[:10]] * 5)
    assert agreement_of(compared["columns"]) is None
    assert "20 different items" in shortfall(compared, "verify.min_agreement=0.9")


@pytest.mark.parametrize(
    ("output", "task", "things"),
    [
        (clusters(), "generic", "neighbours"),
        (3 * clusters(384), "generic", "neighbours"),
        ({"sentence_embedding": 3 * clusters()}, "generic", "neighbours"),
        (3 * clusters(), "generic", "labels"),
        (clusters(384).softmax(1), "generic", "labels"),
        ({"logits": clusters(384)}, "generic", "labels"),
        (clusters(384), "classification", "labels"),
    ],
)
def test_embeddings_are_told_from_scores(output, task, things):
    assert agreement_of(compare([output], [output], task)["columns"]).things == things


# Detection

CAT = (0, 0.9, [0.3, 0.3, 0.2, 0.2])
DOG = (1, 0.8, [0.7, 0.7, 0.2, 0.2])


def as_queries(found, has_background):
    logits = torch.full((1, 8, 5), -20.0)
    boxes = torch.full((1, 8, 4), 0.5)
    if has_background:
        logits[..., -1] = 0
    for query, (label, score, box) in enumerate(found):
        logits[0, query, label] = math.log(score / (1 - score))
        boxes[0, query] = T(box)
    return {"logits": logits, "pred_boxes": boxes}


def as_list(found):
    centres, sizes = (600 * T([box for _, _, box in found]).reshape(-1, 4)).chunk(2, 1)
    labels = T([label for label, _, _ in found], dtype=torch.int64)
    corners = torch.cat([centres - sizes / 2, centres + sizes / 2], 1)
    return [{"boxes": corners, "labels": labels, "scores": T([score for _, score, _ in found])}]


@pytest.mark.parametrize(
    "form",
    [lambda found: as_queries(found, True), lambda found: as_queries(found, False), as_list],
    ids=["softmax", "sigmoid", "lists"],
)
@pytest.mark.parametrize(
    ("candidate", "reference", "agreement"),
    [
        pytest.param([DOG, CAT], [CAT, DOG], 1, id="in another order"),
        pytest.param([CAT], [CAT, DOG], 2 / 3, id="lost"),
        pytest.param([], [CAT], 0, id="all lost"),
        pytest.param([CAT, DOG], [CAT], 2 / 3, id="invented"),
        pytest.param([CAT, CAT], [CAT], 2 / 3, id="doubled"),
        pytest.param([CAT, (2, *DOG[1:])], [CAT, DOG], 0.5, id="another label"),
        pytest.param([CAT, (1, 0.8, [0.78, 0.7, 0.2, 0.2])], [CAT, DOG], 0.5, id="moved"),
        pytest.param([CAT, (1, 0.7, [0.705, 0.7, 0.2, 0.2])], [CAT, DOG], 1, id="nudged"),
        pytest.param([(0, 0.49, CAT[2])], [(0, 0.51, CAT[2])], 1, id="at the threshold"),
        pytest.param([(0, 0.49, CAT[2])], [CAT], 0, id="fallen below it"),
        pytest.param([CAT, (1, 0.2, DOG[2])], [CAT], 1, id="not kept"),
        pytest.param([(0, 0.2, CAT[2])], [(0, 0.2, CAT[2])], None, id="nothing kept"),
    ],
)
def test_boxes(form, candidate, reference, agreement):
    columns = compare([form(candidate)], [form(reference)])["columns"]
    assert columns.get("box_agreement") == pytest.approx(agreement)
    assert "label_agreement" not in columns


def test_lists_of_detections_are_compared_in_batches_of_any_size():
    reference = [as_list([CAT, DOG]) + as_list([]), as_list([DOG] * 1), as_list([CAT] * 8)]
    assert failures(compare([as_list([DOG, CAT]) + as_list([]), *reference[1:]], reference)) == []

    compared = compare([as_list([CAT]) + as_list([]), *reference[1:]], reference)
    assert compared["columns"]["box_agreement"] == 20 / 21
    assert failures(compared) == ["list of detections"]
    assert shortfall(compared) is None and "boxes" in shortfall(compared, "verify.min_agreement=0.99")


# The recommendation


@pytest.fixture
def row():
    (row,) = sweep_in_process(*ANY_MODEL, "suite=inference", "optimize=jit")
    real = {"verified_on": "real input and weights", "label_agreement": None, "worst_class_agreement": None}
    return row | real | {"verified_classes": None, "tolerance": 0.3}


def with_limits(row, **limits):
    return row | {"config": row["config"] | {"verify": row["config"]["verify"] | limits}}


@pytest.mark.parametrize("column", ["neighbour_agreement", "box_agreement"])
def test_lost_neighbours_or_boxes_need_the_flag_that_is_shown(row, column):
    assert objection_to(row | {column: 1.0, "label_gap": 0.0, "verified_labels": 1000}) is None
    lossy = row | {column: 0.95, "label_gap": 0.02, "verified_labels": 1000, "relative_error": 5e-4}
    objection = objection_to(lossy)
    assert objection.as_flags() == "--min-agreement 91%"
    assert objection_to(with_limits(lossy, **objection.limits)) is None


def test_a_setting_that_is_far_off_in_one_call_loses_something(row):
    assert objection_to(row | {"relative_error": 5e-4, "worst_call_error": 2e-3}) is None
    assert objection_to(row | {"relative_error": 5e-4, "worst_call_error": 2e-2}).limits == {"tolerance": 9e-3}
