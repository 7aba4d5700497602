"""A training setting must train the same model: its updates and its randomness too."""

import pytest

from bench_runner.tuning.advice import is_trusted
from tests.fake_workers import sweep_in_process
from tests.harness import ROOT, column, tricky

pytestmark = pytest.mark.quick
TRAIN = ["suite=train", "batch_size=8"]


def steps(*names):
    listed = ",".join(f"{ROOT}/tests/tricky_models.py:{name}" for name in names)
    overrides = [*TRAIN, *tricky("mlp", example="pairs"), f"model.step={listed}"]
    if len(names) > 1:
        overrides.append("variants=[model.step]")
    return overrides


def test_updates_are_compared():
    _, *wrong, fused, pieces = sweep_in_process(
        *steps("plain_step", "diverging_step", "step_with_half_the_rate", "fused_step", "step_in_pieces")
    )
    assert all(row["status"] == "mismatch" and "The update differs" in row["error"] for row in wrong)
    assert wrong[1]["update_error"] == pytest.approx(0.5, abs=0.01)
    assert column([fused, pieces], "verification") == ["passed"] * 2 and pieces["update_error"] < 1e-4


def test_mixed_precision_has_the_same_updates():
    (row,) = sweep_in_process(*steps("plain_step"), "precision=amp_bf16")
    assert row["verification"] == "passed" and row["update_error"] < 0.05


@pytest.mark.parametrize("variant", ["lr=0.001,0.002", "optimizer=adam,sgd", "weight_decay=0,0.1"])
def test_another_optimizer_is_no_variant_of_our_step(variant):
    key = f"suite.train.{variant.partition('=')[0]}"
    rows = sweep_in_process(*TRAIN, *tricky("mlp", "[batch,512]"), f"suite.train.{variant}", f"variants=[{key}]")
    assert column(rows, "status") == ["ok", "mismatch"]


def test_weights_that_lose_their_updates_are_not_recommended():
    (row,) = sweep_in_process(
        *TRAIN, *tricky("mlp", "[batch,512]"), "precision=bf16", "suite.train.optimizer=sgd", "suite.train.lr=1e-5"
    )
    assert row["status"] == "ok" and row["update_rounding"] > 0.9 and not is_trusted(row)


def test_a_rewrite_that_forgets_dropout():
    model = tricky("ForgetsDropout", "[batch,64,32]", kind="math,fused")
    assert "With dropout on" in sweep_in_process(*TRAIN, *model, "variants=[model.kwargs.kind]")[1]["error"]


def test_other_numbers_are_judged_by_their_amount():
    model = tricky("Drops", "[batch,64,32]", how="right,'by hand',less,unscaled")
    _, by_hand, *wrong = sweep_in_process(*TRAIN, *model, "variants=[model.kwargs.how]")
    assert (by_hand["verification"], by_hand["randomness"]) == ("passed", "by amount")
    assert all("With dropout on" in row["error"] for row in wrong)


def test_one_dropout_among_many_counts():
    model = tricky("DropsInMany", "[batch,4,32]", how="right,transposed,'one missing','one weaker'")
    _, transposed, missing, weaker = sweep_in_process(*TRAIN, *model, "variants=[model.kwargs.how]")
    assert (transposed["verification"], transposed["randomness"]) == ("passed", "by amount")
    assert "dropout 11 times, and eager fp32 12" in missing["error"] and "rates [0.05, 0.1]" in weaker["error"]


def test_checkpointing_must_draw_the_same_mask_again():
    (row,) = sweep_in_process(*TRAIN, *tricky("dropping_blocks", "[batch,16]"), "suite.train.checkpointing=1")
    assert (row["status"], row["randomness"]) == ("mismatch", "exactly")


@pytest.mark.parametrize("setting", ["precision=amp_bf16", "optimize=jit", "suite.train.accumulate=2"])
def test_right_settings_keep_their_dropout(setting):
    (row,) = sweep_in_process(*TRAIN, *tricky("Drops", "[batch,64,32]"), setting)
    assert row["verification"] == "passed" and row["randomness"]


@pytest.mark.parametrize("name", ["step_without_backward", "step_that_clears_too_soon"])
def test_a_step_that_trains_nothing_is_an_error(name):
    (row,) = sweep_in_process(*steps(name))
    assert row["status"] == "error" and "trains nothing" in row["error"]


def test_logging_is_not_called_forward():
    (row,) = sweep_in_process(*steps("logging_step"))
    assert row["other_s"] >= 0.1 and 0 < row["forward_s"] < row["other_s"]
