"""`tune` with limits on memory and latency, in real workers."""

import json
import re

import pandas
import pytest

from bench_runner.tuning.result import NOTHING_FITS
from tests.harness import COMPARED, ROOT, clocked, hungry, known

TUNE = ["tune", *COMPARED, "precision=fp32", "optimize=default"]


def test_the_exact_largest_batch_for_a_known_use_of_memory(cli):
    out = cli(*TUNE, *known("Allocates", mib=1), "optimize=default,channels_last", "memory_limit=37.5MiB").out
    table = pandas.read_parquet("outputs/results.parquet")
    probed = table[(table.optimize == "default") & (table.processes.fillna(1) == 1)]
    assert probed.batch_size.tolist() == [1, 2, 4, 8, 16, 32, 37, 38]  # The last two are where it is predicted to end.
    assert re.search(r"fp32 default +8 +37 +37.0 MiB", out) and table.sweep_id.nunique() == 1
    cli("reproduce", re.search(r"reproduce (\w+)", out)[1])


def test_a_faster_setting_gets_its_own_search_and_a_fresh_confirmation(cli):
    model = clocked("SlowInFp32", seconds=0.01, mib=1, fits_up_to_mib=3)
    out = cli(*TUNE, *model, "precision=fp32,fp16,tf32", "timing.processes=4").out
    assert re.search(r"fp32 default +\d+ +3 ", out) and re.search(r"fp16 default +\d+ +6 ", out)
    assert "tf32 default was dropped: unsupported" in out
    last = pandas.read_parquet("outputs/results.parquet").iloc[-1]
    assert (last.precision, last.verdict, last.verification) == ("fp16", "faster", "passed")
    assert f"Best throughput: batch_size={last.batch_size} precision=fp16" in out
    assert last.speedup == pytest.approx(3 * 6 / 3, rel=1e-3)  # a third of the time, for twice the batch


def test_the_largest_chunk_in_training(cli):
    model = [*known("Scales", "[batch,1024,chunk]"), "suite=train"]
    out = cli(*TUNE, *model, "--over", "chunk_size", "--step", "16", "memory_limit=4MiB").out
    peaks = (
        pandas.read_parquet("outputs/results.parquet")
        .astype({"chunk_size": int})
        .groupby("chunk_size")
        .peak_memory_bytes.max()
    )
    largest = int(re.search(r"fp32 default +\d+ +(\d+)", out)[1])
    assert 4 * 2**20 - 3 * 16 * 1024 * 4 * 2 < peaks[largest] <= 4 * 2**20 and pandas.isna(peaks[largest + 16])


def test_max_memory_on_a_cpu_counts_the_process(cli):
    model = [*TUNE, *known("Allocates", mib=1), "--max-size=2", "--format=json"]
    assert json.loads(cli(*model, "--max-memory=64MiB", code=1).out)["best"] is None
    (point,) = json.loads(cli(*model, "--max-memory=2GiB").out)["front"]
    assert point["memory_bytes"] <= 3 * 2**20 and point["needed_bytes"] > 64 * 2**20


def test_a_typed_training_batch_is_held(cli):
    answer = json.loads(cli(*TUNE, *hungry("Deep", "[batch,8,16]"), "suite=train", "batch_size=6", "--format=json").out)
    assert answer["best"]["batch_size"] == 6 == answer["settings"][0]["largest"]


def test_a_training_answer_whose_loss_curve_fails_gives_way_to_the_next(cli):
    step = [*clocked("DriftsInFp16"), "suite=train", "batch_size=8", "suite.train.fused=false"]
    out = cli(*TUNE, *step, "precision=fp32,amp_fp16,amp_bf16").out
    checked = pandas.read_parquet("outputs/results.parquet").dropna(subset="verified_steps")
    assert checked[["precision", "status"]].values.tolist() == [["amp_fp16", "mismatch"], ["amp_bf16", "ok"]]
    assert "Best throughput: batch_size=8 precision=amp_bf16" in out and "Over 200 steps" in out


def test_nothing_fits(cli):
    answer = json.loads(cli(*TUNE, *known("Sleeps"), "--max-latency", "1ms", "--format=json", code=1).out)
    assert (answer["best"], answer["note"]) == (None, NOTHING_FITS)


def test_the_search_runs_between_a_size_that_is_too_small_and_one_that_fails(cli):
    model = ["model=custom", f"model.target={ROOT}/tests/tuning/picky_models.py:Normalised", "model.input=[batch,64]"]
    out = " ".join(cli(*TUNE, *model, "suite=train").out.split())
    assert re.search(r"fp32 default \d+ 5 ", out) and re.search("Best throughput: batch_size=[2-5] ", out)
    assert "starts at batch_size=2, since 1 gave error: ValueError: Expected more than 1 value per channel" in out
    assert "ends at batch_size=5, since 6 gave error: RuntimeError: Expected canUse32BitIndexMath" in out


@pytest.mark.parametrize(
    ("words", "message"), [("seed=1,2", "lists only for"), ("suite=default", "suite=inference or")]
)
def test_mistakes(cli, words, message):
    assert message in cli(*TUNE, *known("Scales"), words, code=2).err
