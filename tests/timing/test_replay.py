"""A replay's figures: their arithmetic, and on the fake clock in real workers."""

import random

import pytest
import torch

from bench_runner.timing.call_mix import CallMix
from bench_runner.timing.turns import Pair, PairedCalls, on_common_calls
from tests.harness import ROOT
from tests.replayed_models import LENGTHS

FILE = f"{ROOT}/tests/replayed_models.py"
MODEL = ["model=custom", f"model.target={FILE}:ByLength", f"model.example={FILE}:calls", "suite=replay"]
BASE = ["device=cpu", "threads=1", "timing.processes=1"]
TOTAL_S = sum(LENGTHS) / 1000


def mix_of(sizes):
    return CallMix([{"size": size, "shape": [size], "kind": size} for size in sizes])


def rows_of(sweep, *overrides):
    return sweep(*MODEL, *overrides, base=BASE)


@pytest.mark.quick
@pytest.mark.parametrize("count", [1, 3, 7, 40, 400])
def test_the_ranges_hold_each_call_once_and_do_not_overlap(count):
    chance = random.Random(count)
    sizes = [int(2 ** chance.uniform(2, 13)) for _ in range(count)]
    by_size = mix_of(sizes).by_size(sizes, [2 * size for size in sizes])
    assert min(count, 2) <= len(by_size) <= 5
    for figures in by_size:
        within = [size for size in sizes if figures["from_size"] <= size <= figures["to_size"]]
        assert (figures["calls"], figures["time_s"], figures["speedup"]) == (len(within), sum(within), 2)
        assert figures["calls"] >= min(5, count // 6)
    assert sum(figures["calls"] for figures in by_size) == count


@pytest.mark.quick
@pytest.mark.parametrize("sizes", [[*[10] * 99, 10_000], [int(1.02**power) + 5 for power in range(300)]])
def test_the_first_few_calls_of_any_process_stand_for_the_whole_mix(sizes):
    def cost(size):
        return 20 + size + size**2 / 500

    mix = mix_of(sizes)
    required = set()
    for part in range(3):
        order, needed = mix.order(part, 3, takes_whole_part=False)
        assert sorted(order) == list(range(len(sizes))) and needed <= 12
        estimate = sum(mix.completed({index: cost(sizes[index]) for index in order[:needed]}))
        assert estimate == pytest.approx(sum(map(cost, sizes)), rel=0.05)
        order, needed = mix.order(part, 3, takes_whole_part=True)
        required |= set(order[:needed])
    assert len(required) == len(sizes)


@pytest.mark.quick
def test_pairs_that_took_other_calls_differ_only_by_their_processes():
    mix = mix_of([10] * 4)

    def pair(own_call, own_s, pace):
        times = ({0: [1.0], own_call: [1.0]}, {0: [pace], own_call: [own_s]})
        return Pair.of_calls(PairedCalls(mix, times), ([1.0], [1.0]))

    pairs = on_common_calls([pair(1, 0.1, 0.5 / 1.02), pair(2, 0.5, 0.5), pair(3, 0.9, 0.5 * 1.02)])
    assert [pair.typical for pair in pairs] == pytest.approx([0.5 / 1.02, 0.5, 0.5 * 1.02])


def test_the_total_the_percentiles_and_the_speedup_in_each_range(sweep):
    baseline, row = rows_of(sweep, "precision=fp32,bf16")
    assert baseline["time_s"] == pytest.approx(TOTAL_S, rel=1e-3)
    assert baseline["throughput"] == pytest.approx(12 / TOTAL_S, rel=1e-3)
    assert baseline["call_median_s"] == pytest.approx(0.016, rel=1e-3)
    assert baseline["call_p99_s"] == pytest.approx(0.064 + 0.89 * 0.064, rel=1e-3)
    assert 2 * 128 * 16 <= baseline["peak_memory_bytes"] < 3 * 128 * 16  # the largest call's input and output

    assert (row["status"], row["verification"], row["calls"], row["paired"]) == ("ok", "passed", 12, True)
    assert row["speedup"] == pytest.approx(TOTAL_S / (12 * 0.008 + TOTAL_S / 4), rel=1e-3)
    assert row["baseline_time_s"] == pytest.approx(TOTAL_S, rel=1e-3)
    assert [sizes["to_size"] for sizes in row["by_size"]] == [sizes["to_size"] for sizes in baseline["by_size"]]
    for sizes in row["by_size"]:
        lengths = [length for length in LENGTHS if sizes["from_size"] <= 4 * length <= sizes["to_size"]]
        assert sizes["speedup"] == pytest.approx(sum(lengths) / sum(8 + length / 4 for length in lengths), rel=1e-3)
    assert row["by_size"][0]["speedup"] < 1 < row["by_size"][-1]["speedup"]


def test_a_long_pass_is_shared_out_and_screening_estimates_all_of_it(sweep):
    short = ["precision=bf16", "verify.enabled=false", "timing.budget_s=0.01"]
    for overrides in (["timing.processes=3"], ["verify.stage=screen"]):
        (row,) = rows_of(sweep, *short, *overrides)
        assert row["time_s"] == pytest.approx(12 * 0.008 + TOTAL_S / 4, rel=0.03)
        assert row["speedup"] == pytest.approx(TOTAL_S / (12 * 0.008 + TOTAL_S / 4), rel=0.03)


def test_a_new_shape_costs_as_often_as_shapes_occur_only_once(sweep):
    torch.save([torch.ones(1, length, 4) for length in (1, 5, 5, 5, 6, 7, 9)], "calls.pt")
    costly = ["verify.input=calls.pt", "+model.kwargs.new_shape_ms=100", "timing.iterations=3"]
    (row,) = rows_of(sweep, *costly)
    assert row["time_s"] == pytest.approx(0.038 + 2 * 0.1, rel=1e-3)  # The smallest and the largest warm up.
    (warm,) = rows_of(sweep, *costly, "timing.warmup=2")
    assert warm["time_s"] == pytest.approx(0.038, rel=1e-3)


def test_a_fault_at_one_size_is_found(sweep):
    (wrong,) = rows_of(sweep, "precision=bf16", "+model.kwargs.wrong_from=128", "baseline.enabled=false")
    (nan,) = rows_of(sweep, "+model.kwargs.nan_at=32")
    assert (wrong["status"], wrong["verification"]) == ("mismatch", "failed")
    assert nan["status"] == "mismatch" and "[1, 32, 4]" in nan["error"]
