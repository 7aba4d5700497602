"""Which comparisons a check asks for and what it makes of the replies, against scripted workers."""

import math

import pytest

from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Cause, Status
from bench_runner.verify.basis import Basis, InputKind
from bench_runner.verify.coverage import grade_coverage
from bench_runner.verify.verification import verify
from tests.fake_workers import scripted_pool
from tests.harness import VERIFIED, config_of, known

pytestmark = pytest.mark.quick

ALL_SEEN = {"is_changed": False, "layers": {"body": [1.0, 10]}}
MADE_UP = ALL_SEEN | {"is_changed": True}


def compared(error, **finding):
    output = {"kind": "output", "error": error, "count": 9, "obstacle": None} | finding
    columns = {"relative_error": error} if math.isfinite(error) else {}
    return {"findings": {"output": output}, "columns": columns, "has_dropout": False}


def setting(*overrides):
    return config_of(*VERIFIED, *known("Scales"), "suite=inference", *overrides)


def verified(*overrides, **replies):
    usual = {"reference": None, "layer_sensitivity": ALL_SEEN, "reference_layers": None, "layer_errors": lambda *_: []}
    pool = scripted_pool(**usual | replies)
    return verify(pool.factory(setting(*overrides)), {"weights": "random"}), pool


def test_a_right_setting_takes_three_workers():
    verification, pool = verified("precision=bf16", check=compared(0.01))
    assert pool.ops == ["reference", "check", "layer_sensitivity"] and pool.started == 3
    assert verification.columns == {
        "verification": "passed", "relative_error": 0.01, "tolerance": 0.05, "verified_batch_size": 1,
        "verified_on": "noise and random weights", "verified_with_made_up_weights": False, "verified_share": 1,
        "unseen_layers": None,
    }  # fmt: skip


@pytest.mark.parametrize(("self_error", "outcome"), [(0.0, "failed"), (0.04, "unstable")])
def test_a_difference_is_blamed_on_the_setting_only_if_eager_fp32_repeats_itself(self_error, outcome):
    verification, pool = verified("precision=bf16", check=[compared(0.1), compared(self_error)])
    assert (verification.outcome, verification.figures["self_error"]) == (outcome, self_error)
    assert bool(verification.problem) == (outcome == "failed")
    reference, candidate, control = (request.args[0]["config"]["precision"] for request in pool.requests[:3])
    assert control == reference != candidate


@pytest.mark.parametrize(
    ("precision", "has_nan", "outcome"),
    [("fp16", True, "partial"), ("fp16", False, "failed"), ("bf16", True, "failed")],
)
def test_only_an_overflow_in_fp16_is_forgiven_to_synthetic_weights(precision, has_nan, outcome):
    broken = compared(math.inf, obstacle="cannot be subtracted", has_nan=has_nan)
    against_itself = [compared(0.0)] * 3  # repeated, and twice with jitter
    replies = [compared(0.001), broken, *against_itself]
    verification, _ = verified(f"precision={precision}", check=replies, layer_sensitivity=MADE_UP)
    assert verification.outcome == outcome
    assert verification.figures["relative_error"] == (0.001 if outcome == "partial" else None)


@pytest.mark.parametrize("failure", [WorkerFailed(Status.OOM, ""), WorkerFailed(Status.CRASHED, "", Cause.KILLED)])
def test_the_batch_is_halved_until_the_reference_fits(failure):
    verification, _ = verified("precision=bf16", "batch_size=8", reference=[failure, failure, None], check=compared(0))
    assert (verification.outcome, verification.figures["verified_batch_size"]) == ("passed", 2)


@pytest.mark.parametrize(
    ("status", "cause", "outcome", "row_status"),
    [
        (Status.OOM, None, "skipped", None),
        (Status.TIMEOUT, None, "skipped", Status.TIMEOUT),
        (Status.UNSUPPORTED, None, "skipped", Status.ERROR),
        (Status.UNSUPPORTED, Cause.DATA_DEPENDENT_BRANCH, "failed", Status.UNSUPPORTED),
    ],
)
def test_a_check_that_breaks_fails_the_row_unless_it_does_not_fit(status, cause, outcome, row_status):
    verification, _ = verified("precision=bf16", check=WorkerFailed(status, "It broke.", cause))
    assert verification.outcome == outcome
    assert (verification.status if verification.problem else None) == row_status


@pytest.mark.parametrize(
    ("effect", "has_stand_in_weights", "unchecked", "outcome"),
    [
        (1.0, True, [], "passed"),
        (0.01, False, [], "passed"),
        (0.01, True, [], "partial"),
        (1e-5, False, [], "partial"),
        (1e-5, True, [], "blind"),
        (1.0, True, ["update"], "partial"),
        (0.01, True, ["gradient"], "loss_only"),
        (1e-5, True, ["gradient"], "blind"),
    ],
)
def test_the_worst_gap_decides_the_outcome(effect, has_stand_in_weights, unchecked, outcome):
    layers = {"head": [1.0, 10], "body": [effect, 10]}
    assert grade_coverage({}, layers, has_stand_in_weights, output_limit=0.05, unchecked=unchecked).outcome == outcome


@pytest.mark.parametrize(
    ("text", "basis"),
    [
        ("real input and weights", Basis(InputKind.REAL)),
        ("random weights", Basis(InputKind.REAL, "random")),
        ("noise", Basis(InputKind.NOISE)),
        ("noise and partly random weights", Basis(InputKind.NOISE, "partial")),
        ("views of one picture", Basis(InputKind.ONE_PICTURE)),
        ("views of one picture and the factory's weights", Basis(InputKind.ONE_PICTURE, "factory")),
    ],
)
def test_the_stored_texts_of_verified_on(text, basis):
    assert Basis.parse(text) == basis and str(basis) == text


@pytest.mark.parametrize(
    ("reply", "layer"),
    [
        (lambda *_: [{"a#1#0": 0.01, "b#1#0": 0.02}, {"a#1#0": 0.01, "b#2#0": 0.3, "c#1#0": 0.9}], "b"),
        (lambda *_: [{"a#1#0": 0.01}], None),
        (WorkerFailed(Status.ERROR, "It broke."), None),
    ],
)
def test_a_mismatch_stands_whether_or_not_a_layer_is_found(reply, layer):
    verification, _ = verified("precision=bf16", check=[compared(0.1), compared(0.0)], layer_errors=reply)
    assert (verification.status, verification.figures.get("first_differing_layer")) == (Status.MISMATCH, layer)
    assert verification.problem
