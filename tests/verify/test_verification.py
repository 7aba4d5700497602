"""Known faults are caught and right settings pass, with real models in this process."""

import numpy
import pytest
import torch

from bench_runner.tuning.advice import is_trusted
from bench_runner.verify.judging import judge
from bench_runner.verify.tolerances import tolerance_of
from tests.fake_workers import sweep_in_process
from tests.harness import QUICK, column, config_of, convnet, known, ordinary, tricky

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("precision", "has_tf32", "tolerance"),
    [
        ("fp32", False, 1e-4),
        ("fp32", True, 5e-3),
        ("fp32_strict", True, 1e-4),
        ("amp_fp16", False, 1e-2),
        ("bf16", False, 5e-2),
    ],
)
def test_tolerance_follows_what_the_device_computes_in(precision, has_tf32, tolerance):
    assert tolerance_of(config_of(f"precision={precision}"), has_tf32) == tolerance


def test_a_value_that_tracing_baked_in_is_caught():
    assert column(sweep_in_process(*known("BakesInItsInput"), "optimize=jit"), "status") == ["unsupported"] * 2


def test_a_wrong_gradient_is_caught_though_the_loss_is_right():
    inference, train = sweep_in_process(*known("WrongGradient"), "precision=fp16")
    assert (inference["status"], train["status"]) == ("ok", "mismatch")
    assert train["loss_error"] < 0.01 and train["relative_error"] == pytest.approx(2, rel=0.01)


def test_numpys_numbers_are_no_excuse_for_a_wrong_precision():
    (row,) = sweep_in_process(*ordinary("MasksWithNumpy"), "suite=inference", "precision=amp_bf16")
    assert row["status"] == "mismatch"


def test_a_model_that_still_differs_from_itself_is_not_blamed_on_the_setting():
    (row,) = sweep_in_process(*ordinary("Unrepeatable"), "suite=inference", "precision=fp32_strict")
    assert (row["status"], row["verification"]) == ("ok", "unstable") and "differs from itself" in row["warnings"]


@pytest.mark.parametrize("window", ["null", 3])
def test_a_trace_that_froze_a_cache_is_a_mismatch(window):
    rows = sweep_in_process(*ordinary("Cached", window=window), "suite=inference", "optimize=jit")
    rows += sweep_in_process(*ordinary("Cached", window=window), "suite=inference", "precision=bf16")
    assert column(rows, "verification") == ["failed", "passed"]


def test_statistics_that_training_no_longer_moves_are_a_mismatch():
    (row,) = sweep_in_process(*ordinary("FreezesItsStatistics"), "suite=train", "batch_size=8", "optimize=jit")
    assert row["status"] == "mismatch" and "The state of norm" in row["error"]


@pytest.mark.parametrize("by", ["last_layer", "gate", "layer_scale", "buffer", "norm"])
def test_zero_or_tiny_weights_hide_no_fault(by):
    settings = ["suite=inference", "optimize=jit", "+model.kwargs.is_broken=true,false"]
    broken, right = sweep_in_process(*ordinary("Hides", by=by), *settings)
    assert (broken["status"], right["verification"]) == ("mismatch", "passed")
    assert "made-up weights" in broken["error"] and broken["relative_error"] > broken["tolerance"]
    assert right["verified_with_made_up_weights"] and right["verified_share"] == 1


@pytest.mark.parametrize("by", ["sigmoid", "constant"])
def test_a_part_that_stays_hidden_is_named_and_the_setting_is_not_trusted(by):
    (row,) = sweep_in_process(*ordinary("Hides", by=by), "suite=inference", "optimize=jit")
    assert (row["status"], row["verification"]) == ("ok", "blind") and not is_trusted(row)
    assert "body" in row["unseen_layers"] and "cannot see" in row["warnings"] and row["verified_share"] < 0.1


@pytest.mark.parametrize("has_bias", [False, True])
def test_layers_behind_a_dead_relu_are_revived(has_bias):
    model = tricky("BehindDeadRelu", "[batch,4]", has_bias=has_bias)
    (row,) = sweep_in_process(*model, "suite=inference", "optimize=jit")
    assert (row["verification"], row["verified_with_made_up_weights"]) == ("passed", True)


def test_a_signal_that_fades_with_depth_is_amplified_until_every_layer_shows():
    (row,) = sweep_in_process(*ordinary("fading"), "suite=inference", "optimize=jit")
    assert (row["verification"], row["verified_with_made_up_weights"]) == ("passed", True)


def test_a_cut_gradient_is_caught_however_small_its_share():
    (row,) = sweep_in_process(*ordinary("CutsAGradient"), "suite=train", "optimize=jit", "precision=amp_bf16")
    assert row["relative_error"] < row["tolerance"] and row["error"] == "The gradient of narrow is missing."


def test_masked_logits_pass_and_their_mask_drowns_out_no_error():
    plain, traced = (sweep_in_process(*ordinary("MaskedLogits"), f"optimize={mode}") for mode in ("default", "jit"))
    assert column(plain, "status") == ["ok", "ok"] and column(traced, "verification") == ["passed", "passed"]
    wrong = sweep_in_process(*ordinary("MaskedLogits", mask=-1e9, factor=2), "suite=inference", "optimize=jit")
    assert column(wrong, "relative_error") == [pytest.approx(1)]


def test_an_overflow_is_no_mask_even_with_verification_off():
    (row,) = sweep_in_process(*ordinary("Overflows"), "suite=inference", "precision=fp16", base=QUICK)
    assert row["status"] == "mismatch" and "where eager fp32's has a number" in row["error"]


def test_labels_and_masks_go_by_agreement_and_a_mismatch_names_the_output():
    settings = ["suite=inference", "batch_size=64", "optimize=jit", "precision=amp_bf16"]
    right, labels, keep = sweep_in_process(*ordinary("Detects", wrong="null,labels,keep"), *settings)
    assert right["verification"] == "passed", right["error"]
    assert labels["error"].startswith("The output labels differs from eager fp32's in 100.00% of its values")
    assert keep["error"].startswith("The output keep differs")


def test_unusual_parameters_are_counted_cast_and_compared():
    ids = "{shape:[batch,8],dtype:int64,high:100}"
    rows = sweep_in_process(*ordinary("sparse", ids), "suite=train", "precision=amp_bf16,fp16", "batch_size=4")
    rows += sweep_in_process(*ordinary("OddTensors"), "precision=amp_bf16", "batch_size=4")
    assert column(rows, "verification") == ["passed"] * 4, (column(rows, "error"), column(rows, "warnings"))
    dense, sparse = 4 * (16 * 17 + 16) + 8 * 16 + 8 * 16, 16 * (2 * 8 + 4)
    assert rows[2]["model_bytes"] == dense + sparse


def test_right_settings_pass_in_every_benchmark():
    rows = sweep_in_process(*convnet(), "batch_size=4", "precision=fp32,amp_fp16,bf16", "optimize=channels_last,jit")
    rows += sweep_in_process(*known("with_dropout"), "suite=train", "optimize=jit")
    track = [
        "model=waveunet",
        "model.width=2",
        "model.depth=2",
        "suite=track",
        "chunk_size=999",
        "suite.track.length=2500",
    ]
    rows += sweep_in_process(*track, "suite.track.shifts=0", "optimize=jit")
    for row in rows:
        is_coarse = (row["benchmark"], row["precision"]) == ("train", "bf16")  # Such weights lose small updates.
        assert row["verification"] == ("partial" if is_coarse else "passed"), row["error"] or row["warnings"]


@pytest.mark.parametrize(
    ("sensitivity", "fails", "unchecked"), [(0.01, True, []), (0.3, False, []), (0.9, False, ["gradient"])]
)
def test_a_check_that_could_not_fail_is_known_as_such(sensitivity, fails, unchecked):
    def findings(error):
        return {"gradient": {"kind": "gradient", "error": error, "count": 9, "obstacle": None}}

    judgement = judge(findings(0.4), 0.05, True, ["gradient"], lambda: findings(0), lambda *_: findings(sensitivity))
    assert (bool(judgement.problem), judgement.unchecked) == (fails, unchecked)


def test_the_tolerance_can_be_set():
    rows = sweep_in_process(*convnet(), "suite=inference", "precision=bf16", "verify.tolerance=1e-6,0.5")
    assert column(rows, "status") == ["mismatch", "ok"] and rows[0]["self_error"] == 0


def test_real_files_as_the_input():
    soundfile, image = pytest.importorskip("soundfile"), pytest.importorskip("PIL.Image")
    soundfile.write("song.wav", numpy.full(50, 0.25), 44100)
    image.new("CMYK", (30, 20)).save("white.JPG")
    torch.save({"weight": torch.tensor(1.0)}, "one.pt")
    common = ["suite=inference", "precision=fp16", "model.checkpoint=one.pt", "batch_size=2", "chunk_size=40"]
    (audio,) = sweep_in_process(
        *known("Scales", "[batch,2,chunk]"), "model.task=separation", *common, "verify.input=song.wav"
    )
    (picture,) = sweep_in_process(*known("Scales", "[batch,3,chunk,chunk]"), *common, "verify.input=white.JPG")
    assert (audio["output_min"], audio["output_max"], audio["verified_on"]) == (0.25, 0.25, "real input and weights")
    assert picture["output_max"] == pytest.approx((1 - 0.406) / 0.225, rel=0.01)


def test_gradients_that_underflow_at_the_first_loss_scale_are_checked_at_a_later_one():
    settings = ["suite=train", "precision=amp_fp16", "batch_size=4", "suite.train.loss_scale=dynamic,65536"]
    dynamic, static = sweep_in_process(*ordinary("Faint"), *settings)
    assert dynamic["verification"] == "passed", dynamic["error"]
    assert static["verification"] == "failed" and "gradient" in static["error"]
