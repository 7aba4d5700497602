"""Checks that need real workers: for a fresh process, a clock of their own, a compiler or a crash."""

import pandas
import pytest

import bench_runner
from tests.harness import COMPARED, VERIFIED, clocked, column, known, ordinary, tricky

TRAIN = [*VERIFIED, "suite=train", "batch_size=8"]


@pytest.mark.parametrize("size", [1, 1e-25])
def test_a_wrong_optimized_path_is_a_mismatch_and_never_recommended(cli, size):
    model = clocked("WrongWhenOptimized", size=size, seconds=0.005, tracing_s=1.002)
    out = cli("-m", *COMPARED, *model, "suite=inference", "optimize=default,jit", "timing.processes=5").out
    row = pandas.read_parquet("outputs/results.parquet").iloc[1]
    assert (row.status, row.verification, row.relative_error) == ("mismatch", "failed", pytest.approx(0.5))
    assert row.speedup > 1 and "Use precision=fp32 optimize=default." in out
    assert (row.compile_s, row.break_even_steps) == (pytest.approx(1.002 + 0.005, rel=1e-3), 202)


def test_both_sides_start_from_the_same_weights_buffers_and_seed(sweep):
    rows = sweep(*known("Unseeded"), "suite=inference", "precision=fp32_strict", base=VERIFIED)
    rows += sweep(*ordinary("Noisy"), "batch_size=8", "optimize=jit", base=VERIFIED)
    rows += sweep(*ordinary("Streams"), "suite=inference", "optimize=jit", base=VERIFIED)
    assert column(rows, "verification") == ["passed"] * 4, column(rows, "error")


@pytest.mark.slow
def test_compiled_code_draws_the_same_numbers(sweep, warm_compiler):
    (row,) = sweep(*ordinary("Noisy"), "suite=inference", "optimize=compile", base=VERIFIED)
    assert row["verification"] == "passed", row["error"]


@pytest.mark.slow
def test_gradients_get_the_room_that_rounding_needs_in_a_real_model(sweep):
    settings = ["suite=train", "chunk_size=64", "batch_size=2", "optimize=channels_last", "timing.iterations=1"]
    (row,) = sweep("model=resnet50", *settings, base=VERIFIED)
    assert row["verification"] == "passed" and row["tolerance"] < 0.5


@pytest.mark.slow
def test_compiled_dropout_is_verified(sweep, warm_compiler):
    (row,) = sweep(*TRAIN, *tricky("Drops", "[batch,64,32]"), "optimize=compile")
    assert row["verification"] == "passed" and row["randomness"], row["error"]


def test_a_check_that_crashes_is_a_failure(cli):
    cli(*VERIFIED, *tricky("CrashesWhenChecked", "[batch,8]"), "suite=inference", "precision=amp_bf16", code=1)
    (row,) = bench_runner.load().to_dict("records")
    assert (row["status"], row["verification"]) == ("crashed", "skipped")
