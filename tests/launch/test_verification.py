import math

import numpy
import pandas
import pytest
import torch

from bench_runner.launch.verification import _judge, tolerance_of
from bench_runner.models.agreement import compare_results
from tests.harness import COMPARED, QUICK, column, config_of, convnet, known

VERIFIED = [*QUICK, "verify.enabled=true"]


def compare(ours, reference, task="generic"):
    ours, reference = ([torch.tensor(values) for values in side] for side in (ours, reference))
    return compare_results({"outputs": ours, "main": ours}, {"outputs": reference, "main": reference}, task)


def test_known_differences():
    assert compare([[3.0, 4.5]], [[3.0, 4.0]], "separation") == {
        "problem": None, "relative_error": 0.1, "max_abs_diff": 0.5, "mean_abs_diff": 0.25,
        "output_min": 3.0, "output_max": 4.5, "snr_db": pytest.approx(20),
    }  # fmt: skip
    assert compare([[[1.0, 0], [1, 0]]], [[[1.0, 0], [0, 1]]], "classification")["label_agreement"] == 0.5
    assert compare([[1e9], [2e-9]], [[1e9], [1e-9]])["relative_error"] == pytest.approx(1)
    assert compare([[1e-30]], [[0.0]])["relative_error"] == 1
    assert "shape" in compare([[1.0]], [[1.0, 1.0]])["problem"]
    assert "NaN" in compare([[math.nan]], [[1.0]])["problem"]
    with pytest.raises(ValueError, match="Even in eager fp32"):
        compare([[1.0]], [[math.inf]])


@pytest.mark.parametrize(
    ("precision", "device", "tolerance"),
    [
        ("fp32", "cpu", 1e-4),
        ("fp32", "cuda:0", 5e-3),
        ("fp32_strict", "cuda:0", 1e-4),
        ("amp_fp16", "cpu", 1e-2),
        ("bf16", "cpu", 5e-2),
    ],
)
def test_tolerance_follows_what_the_device_computes_in(precision, device, tolerance):
    assert tolerance_of(config_of(f"precision={precision}"), device) == tolerance


@pytest.mark.parametrize("size", [1, 1e-25])
def test_a_wrong_optimized_path_is_a_mismatch_and_never_recommended(cli, size):
    model = known("WrongWhenOptimized", size=size, seconds=0.005)
    out = cli("-m", *COMPARED, *model, "suite=inference", "optimize=default,jit", "timing.processes=5").out
    row = pandas.read_parquet("outputs/results.parquet").iloc[1]
    assert (row.status, row.verification, row.relative_error) == ("mismatch", "failed", pytest.approx(0.5))
    assert row.speedup > 1 and "Use precision=fp32 optimize=default." in out
    assert row.break_even_steps == math.ceil(row.compile_s / (row.time_s * (row.speedup - 1)))


def test_a_value_that_tracing_baked_in_is_caught(sweep):
    assert column(sweep(*known("BakesInItsInput"), "optimize=jit", base=VERIFIED), "status") == ["mismatch"] * 2


def test_a_wrong_gradient_is_caught_though_the_loss_is_right(sweep):
    inference, train = sweep(*known("WrongGradient"), "precision=fp16", base=VERIFIED)
    assert (inference["status"], train["status"]) == ("ok", "mismatch")
    assert train["loss_error"] < 0.01 and train["relative_error"] == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize("name", ["Noisy", "Unseeded"])
def test_a_model_that_differs_from_itself_is_not_blamed_on_the_mode(sweep, name):
    (row,) = sweep(*known(name, "[batch,999]"), "suite=inference", "precision=fp32_strict", base=VERIFIED)
    assert (row["status"], row["verification"]) == ("ok", "unstable") and "differs from itself" in row["warnings"]


def test_right_settings_pass_in_every_benchmark(sweep):
    rows = sweep(
        *convnet(), "batch_size=4", "precision=fp32,amp_fp16,bf16", "optimize=channels_last,jit", base=VERIFIED
    )
    rows += sweep(*known("with_dropout"), "suite=train", "optimize=jit", base=VERIFIED)
    track = [
        "model=waveunet",
        "model.width=2",
        "model.depth=2",
        "suite=track",
        "chunk_size=999",
        "suite.track.length=2500",
    ]
    rows += sweep(*track, "suite.track.shifts=0", "optimize=jit", base=VERIFIED)
    assert set(column(rows, "verification")) == {"passed"}, column(rows, "error")


def test_gradients_get_the_room_that_rounding_needs_in_a_real_model(sweep):
    settings = ["suite=train", "chunk_size=64", "batch_size=2", "optimize=channels_last", "timing.iterations=1"]
    (row,) = sweep("model=resnet50", *settings, base=VERIFIED)
    assert row["verification"] == "passed" and row["tolerance"] < 0.5


@pytest.mark.parametrize(("sensitivity", "outcome"), [(0.01, "failed"), (0.3, "passed"), (0.9, "loss_only")])
def test_a_check_that_could_not_fail_is_not_called_passed(sensitivity, outcome):
    def control(jitter):
        return {"problem": None, "loss_error": 0, "relative_error": sensitivity if jitter else 0}

    errors = {"problem": None, "loss_error": 0.001, "relative_error": 0.4}
    assert _judge(errors, 0.05, True, control).values["verification"] == outcome


def test_the_tolerance_can_be_set(sweep):
    rows = sweep(*convnet(), "suite=inference", "precision=bf16", "verify.tolerance=1e-6,0.5", base=VERIFIED)
    assert column(rows, "status") == ["mismatch", "ok"] and rows[0]["self_error"] == 0


def test_real_files_as_the_input(sweep):
    soundfile, image = pytest.importorskip("soundfile"), pytest.importorskip("PIL.Image")
    soundfile.write("song.wav", numpy.full(50, 0.25), 44100)
    image.new("CMYK", (30, 20)).save("white.JPG")
    torch.save({"weight": torch.tensor(1.0)}, "one.pt")
    common = ["suite=inference", "precision=fp16", "model.checkpoint=one.pt", "batch_size=2", "chunk_size=40"]
    (audio,) = sweep(
        *known("Scales", "[batch,2,chunk]"), "model.task=separation", *common, "verify.input=song.wav", base=VERIFIED
    )
    (picture,) = sweep(*known("Scales", "[batch,3,chunk,chunk]"), *common, "verify.input=white.JPG", base=VERIFIED)
    assert (audio["output_min"], audio["output_max"], audio["verified_on"]) == (0.25, 0.25, "real input and weights")
    assert picture["output_max"] == pytest.approx((1 - 0.406) / 0.225, rel=0.01)
