"""The search's decisions, on made-up rows and a clock that only probes move."""

import math
from collections import defaultdict

import pytest

from bench_runner.tuning.budget import Budget, OutOfTime
from bench_runner.tuning.candidates import Cost, Traits
from bench_runner.tuning.excerpt import Tiling, fair_length_s
from bench_runner.tuning.search import Limits, Strategy, Tuner

COSTS = {"default": Cost.NONE, "openvino": Cost.EXPORT, "compile": Cost.COMPILE, "aot": Cost.COMPILE}
PROBE_S = {Cost.NONE: 5, Cost.EXPORT: 20, Cost.COMPILE: 100}


def searched(gains, budget_s=None, limits=None, ladders=(), step_s=lambda size: (1 + size + (size > 8) * size) / 100):
    """`gains` has each setting's speed-up, or None for a wrong one. Returns the result, the probes and their time."""
    now, probed = [0.0], []
    budget = Budget(budget_s, clock=lambda: now[0])
    traits = [Traits(*name.split(), "", COSTS[name.split()[1]], name != "fp32 default") for name in gains]

    def probe(candidate, size, rival):
        is_final = bool(rival and rival.is_final)
        cost_s = PROBE_S[candidate.traits.cost] * (3 if is_final else 1)
        allowed_s = (budget.left_s if is_final else budget.for_a_probe_s) if probed else math.inf
        now[0] += max(0, min(cost_s, allowed_s))
        if cost_s > allowed_s:
            raise OutOfTime
        probed.append((candidate.name, size))
        gain = list(gains.values())[candidate.index]
        time_s = step_s(size) / (gain or 1) / {None: 1, 4: 1.5, 2: 1.2}[candidate.tweaks.get("threads")]
        row = defaultdict(lambda: None, status="ok" if gain else "mismatch", device="cpu", elapsed_s=cost_s)
        row |= {"precision": candidate.traits.precision, "optimize": candidate.traits.optimize, "signature": "abc"}
        row |= {"config": {"verify": {}, "precision": {}, "model": {}, "suite": {}}, "loss_error": 0.0}
        row |= {
            "batch_size": size,
            "input_shape": [size],
            "time_s": time_s,
            "time_p99_s": time_s,
            "peak_memory_bytes": size,
        }
        if rival:
            row["speedup"] = size / time_s / (rival.size / rival.row["time_s"])
            row["verification"] = "failed" if not gain else "passed" if is_final else "screened"
            row["verdict"] = "faster" if row["speedup"] > 1 else "same"
        return row

    strategy = Strategy(False, traits, budget, lambda: ladders)
    return Tuner(list(gains), probe, limits or Limits(), 1, 4096, strategy=strategy).run(), probed, now[0]


def test_sizes_rise_only_while_throughput_does():
    tuning, probed, _ = searched({"fp32 default": 1})
    assert [size for _, size in probed] == [1, 2, 4, 8, 16, 32, 8] and tuning.winner["input_shape"] == [8]


def test_a_limit_that_stops_the_rise_is_approached():
    tuning, _, _ = searched({"fp32 default": 1}, limits=Limits(memory_bytes=30), step_s=lambda size: 1 + size / 100)
    assert 24 <= tuning.winner["input_shape"][0] <= 30


def test_a_setting_can_meet_a_latency_that_the_users_own_cannot():
    tuning, _, _ = searched({"fp32 default": 1, "fp32 openvino": 4}, limits=Limits(latency_s=0.013))
    assert (tuning.winner["optimize"], tuning.winner["input_shape"]) == ("openvino", [4])


@pytest.mark.parametrize(
    ("gains", "untried"),
    [
        ({"int8 openvino": 6, "fp32 compile": 1.3}, "too far behind"),
        ({"amp_bf16 default": None, "amp_bf16 compile": 2}, "slow or wrong"),
        ({"fp32 openvino": 1.8, "fp32 compile": 1.1, "fp32 aot": 1.2}, "another way to compile"),
        ({"fp32 openvino": 1.5, "fp32 compile": 1.9}, None),
    ],
)
def test_a_compile_is_paid_only_where_it_may_win(gains, untried):
    tuning, _, _ = searched({"fp32 default": 1} | gains)
    last = tuning.candidates[-1]
    assert (untried in last.skipped and not last.probes) if untried else tuning.winner["optimize"] == "compile"


@pytest.mark.parametrize("budget_s", [1, 10, 30, 60, 100, 150, 300, 600, 2000])
def test_any_budget_is_kept_and_gives_an_answer(budget_s):
    tuning, _, spent_s = searched({"fp32 default": 1, "fp32 openvino": 1.5, "fp32 compile": 1.9}, budget_s)
    assert spent_s <= max(budget_s, PROBE_S[Cost.NONE])
    assert tuning.winner["optimize"] == ("compile" if budget_s >= 600 else "openvino" if budget_s >= 100 else "default")


def test_a_ladder_is_followed_while_it_gains():
    tuning, _, _ = searched({"fp32 default": 1}, ladders=[[{"threads": 4}, {"threads": 2}, {"threads": 1}]])
    assert [one.dropped for one in tuning.candidates[1:]] == [None, "no faster (1.20x)"]
    assert tuning.winner["speedup"] == pytest.approx(1.5)


def test_jobs_that_ran_side_by_side_are_charged_once():
    budget = Budget(100, clock=lambda: 0)
    jobs = [("7", 10), ("7", 5), ("8_0", 20), ("8_1", 12), ("8_1", 12)]
    budget.charge({"slurm_job_id": job, "elapsed_s": seconds} for job, seconds in jobs)
    assert budget.spent_s == 15 + 24


@pytest.mark.parametrize("chunk_s", [0.5, 3, 7.8, 10])
@pytest.mark.parametrize(("overlap", "batch_size"), [(0.25, 1), (0.1, 1), (0, 1), (0.25, 4)])
def test_an_excerpt_compares_two_tilings_as_the_whole_song_does(chunk_s, overlap, batch_size):
    def ratio(length_s):
        own, other = (
            len(range(0, round(1000 * (length_s + 0.2)), int(1000 * chunk_s * (1 - x)))) for x in (0.25, overlap)
        )
        return own / (math.ceil(other / batch_size) * batch_size)

    length_s = fair_length_s(240, [Tiling(chunk_s, 0.25, 1, True), Tiling(chunk_s, overlap, batch_size, True)])
    assert length_s < 100 and ratio(length_s) == pytest.approx(ratio(24_000), rel=0.04)
