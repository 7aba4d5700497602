import json
import math
import re

import pandas
import pytest

from bench_runner.tuning.advice import work_rate
from bench_runner.tuning.search import Limits, Tuner, largest_that_fits, memory_needed
from tests.harness import COMPARED, ROOT, clocked, hungry, known

TUNE = ["tune", *COMPARED]


@pytest.mark.parametrize("start", [1, 5, 100])
def test_the_search_is_exact_and_logarithmic(start):
    for answer in range(102):
        tried = []
        found = largest_that_fits(lambda size: tried.append(size) or size <= answer, start, 1, 100)  # noqa: B023
        assert found == (min(answer, 100) or None) and len(set(tried)) == len(tried) <= 2 * math.log2(100) + 1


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
    model = [*known("Scales", "[batch,1024,chunk]"), "suite=train", "precision=fp32"]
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
    model = [*TUNE, *known("Allocates", mib=1), "precision=fp32", "--max-size=2", "--format=json"]
    assert json.loads(cli(*model, "--max-memory=64MiB", code=1).out)["best"] is None
    (point,) = json.loads(cli(*model, "--max-memory=2GiB").out)["front"]
    assert point["memory_bytes"] <= 3 * 2**20 and point["needed_bytes"] > 64 * 2**20


def test_sizes_are_ranked_by_items_whatever_the_first_input_is():
    small, large = (row(size, time_s) | {"input_shape": [[9, 9], [size, 9, 64]]} for size, time_s in ((1, 1), (8, 2)))
    assert work_rate(large) == 4 * work_rate(small)


def test_a_typed_training_batch_is_held(cli):
    answer = json.loads(
        cli(
            *TUNE, *hungry("Deep", "[batch,8,16]"), "suite=train", "batch_size=6", "precision=fp32", "--format=json"
        ).out
    )
    assert answer["best"]["batch_size"] == 6 == answer["settings"][0]["largest"]


def test_nothing_fits(cli):
    assert "No setting fits" in cli(*TUNE, *known("Sleeps"), "precision=fp32", "--max-latency", "1ms", code=1).out


def test_the_search_runs_between_a_size_that_is_too_small_and_one_that_fails(cli):
    model = ["model=custom", f"model.target={ROOT}/tests/tuning/picky_models.py:Normalised", "model.input=[batch,64]"]
    out = " ".join(cli(*TUNE, *model, "suite=train", "precision=fp32").out.split())
    assert re.search(r"fp32 default \d+ 5 ", out) and re.search("Best throughput: batch_size=[2-5] ", out)
    assert "starts at batch_size=2, since 1 gave error: ValueError: Expected more than 1 value per channel" in out
    assert "ends at batch_size=5, since 6 gave error: RuntimeError: Expected canUse32BitIndexMath" in out


def row(size, time_s, **more):
    known_columns = dict.fromkeys(("error", "realtime_factor", "speedup", "speedup_low", "speedup_high", "verdict"))
    plain = {"status": "ok", "precision": "fp32", "optimize": "default", "verification": "passed", "device": "cpu"}
    plain |= {
        "world_size": 1,
        "variant": None,
        "update_rounding": None,
        "loss_error": 0.0,
        "config": {"verify": {}, "suite": {"inference": {}}},
        "benchmark": "inference",
    }
    return (
        known_columns
        | plain
        | {"batch_size": size, "input_shape": [size], "time_s": time_s, "time_p99_s": 2 * time_s}
        | more
    )


def test_latency_is_the_p99_losers_go_early_and_luck_does_not_win():
    probed = []

    def probe(candidate, size, rival):
        probed.append(candidate.name)
        if candidate.name == "loser":
            return row(size, 99, speedup=0.3, speedup_low=0.2, speedup_high=0.4, verdict="slower")
        is_lucky = candidate.name == "lucky" and rival is None
        return row(size, 10 + size - is_lucky, speedup=1, speedup_low=0.9, speedup_high=1.1, verdict="inconclusive")

    tuning = Tuner(["plain", "loser", "lucky"], probe, Limits(latency_s=40), 1, 100).run()
    assert [candidate.largest for candidate in tuning.candidates] == [10, None, 11]
    assert probed.count("loser") == 1 and probed[-2:] == ["lucky", "plain"] and tuning.winner["input_shape"] == [10]


def tuned(ranges, status="error", latency_s=None):
    """Each setting works within its range. The later ones are faster."""

    def probe(candidate, size, rival):
        if size not in ranges[candidate.index]:
            return row(size, 0, status=status, error="Broken.", verification=None)
        return row(size, (100 + size) / 3**candidate.index, verdict="faster")

    return Tuner(list(map(str, ranges)), probe, Limits(latency_s=latency_s), 1, 4096).run()


@pytest.mark.parametrize("status", ["error", "mismatch", "crashed"])
@pytest.mark.parametrize("works", [range(1, 38), range(2, 3), range(3, 1000), range(40, 4097)])
def test_both_bounds_are_exact_whatever_the_failure(works, status):
    tuning = tuned([works], status)
    (only,) = tuning.candidates
    assert (only.smallest, only.largest, tuning.winner["input_shape"]) == (works[0], works[-1], [works[-1]])


def test_a_limit_between_the_smallest_size_and_the_next_doubling():
    assert tuned([range(5, 100)], latency_s=2 * 106).candidates[0].largest == 6
    assert "No setting fits" in tuned([range(5, 100)], latency_s=2 * 104).note


@pytest.mark.parametrize("status", ["error", "unsupported", "timeout"])
def test_a_setting_that_fails_at_the_first_ones_best_size_keeps_its_smaller_ones(status):
    tuning = tuned([range(1, 101), range(1, 71), range(0)], status)
    assert [candidate.largest for candidate in tuning.candidates] == [100, 70, None]
    assert tuning.winner["input_shape"] == [70] and len(tuning.candidates[2].probes) == 2


def test_an_unsupported_setting_is_named_as_such_also_behind_a_size_that_is_too_small():
    def probe(candidate, size, rival):
        status = "error" if size == 1 else "unsupported" if candidate.name == "half" else "ok"
        return row(size, 1, status=status, error=None if status == "ok" else f"At {size}.")

    half, full = Tuner(["half", "full"], probe, Limits(), 1, 8).run().candidates
    assert (half.dropped, list(half.probes), full.smallest, full.largest) == ("unsupported: At 2.", [1, 2], 2, 8)


def test_a_broken_model_is_not_said_to_be_too_large_and_is_soon_given_up():
    tuning = tuned([range(0), range(0)])
    assert [list(candidate.probes) for candidate in tuning.candidates] == [[1, 2, 4, 8, 16, 32, 64], [1]]
    assert "No setting ran" in tuning.note and tuning.candidates[0].dropped == "error: Broken."


def test_on_cuda_the_limit_counts_the_cache_and_the_context():
    on_gpu = row(1, 1, device="cuda:0", peak_memory_bytes=1, reserved_memory_bytes=10, context_memory_bytes=500)
    assert memory_needed(on_gpu) == 510 and Limits(memory_bytes=509).broken_by(on_gpu)


@pytest.mark.parametrize(
    ("words", "message"), [("seed=1,2", "lists only for"), ("suite=default", "suite=inference or")]
)
def test_mistakes(cli, words, message):
    assert message in cli(*TUNE, *known("Scales"), words, code=2).err


def test_in_a_container_the_weights_of_an_aot_package_count():
    """There NVML does not give the context, which would hold them."""
    plain = {"device": "cuda:0", "peak_memory_bytes": 9, "reserved_memory_bytes": 2**20, "context_memory_bytes": None}
    assert memory_needed(plain | {"unseen_memory_bytes": 2**32}) - memory_needed(plain) == 2**32
