"""The search's policy, with a fake prober and a clock that only probes move."""

import math

import pytest

from bench_runner.memory.need import memory_needed
from bench_runner.tuning import prospects
from bench_runner.tuning.advice import work_rate
from bench_runner.tuning.budget import Budget, OutOfTime
from bench_runner.tuning.candidates import Cost, Drop, DropCause, Skip, Traits
from bench_runner.tuning.limits import Limits
from bench_runner.tuning.result import NOTHING_FITS, NOTHING_RAN
from bench_runner.tuning.sizing import SizeRange
from tests.tuning.fake_prober import FakeProber, made_row, search_of

pytestmark = pytest.mark.quick

COSTS = {"default": Cost.NONE, "openvino": Cost.EXPORT, "compile": Cost.COMPILE, "aot": Cost.COMPILE}
TYPES = {"fp32": "fp32", "amp_bf16": "bf16", "int8": "int8"}
PROBE_S = {Cost.NONE: 5, Cost.EXPORT: 20, Cost.COMPILE: 100}
GAIN_BY_THREADS = {None: 1, 4: 1.5, 2: 1.2}


@pytest.fixture(autouse=True)
def cpu_with_bf16(monkeypatch):
    monkeypatch.setattr(prospects, "computes_in_bf16", lambda: True)


def spills_above_8(size):
    """Returns the time of a step whose items cost twice as much in a batch above 8."""
    return (1 + size if size <= 8 else 1 + 2 * size) / 100


class World:
    """Settings with known speed-ups, of which the first is the user's own. A speed-up of None is a wrong output."""

    def __init__(self, gains, budget_s=None, limits=None, step_s=spills_above_8, weights="checkpoint", **of_prober):
        self.gains = gains
        self.step_s = step_s
        self.weights = weights
        self.spent_s = 0.0
        self.budget = Budget(budget_s, clock=lambda: self.spent_s)
        self.prober = FakeProber(self.row_for, **of_prober)
        traits = []
        for name in gains:
            precision, mode = name.split()
            traits.append(
                Traits(precision, mode, cost=COSTS[mode], is_optional=bool(traits), computes_in=TYPES[precision])
            )
        sizes = SizeRange(1, 4096, finds_largest=False)
        self.search = search_of(list(gains), self.prober, sizes, limits, budget=self.budget, traits=traits)

    def row_for(self, probe):
        traits = probe.candidate.traits
        cost_s = self.spend_time_on(probe)
        gain = list(self.gains.values())[probe.candidate.index]
        time_s = self.step_s(probe.size) / (gain or 1) / GAIN_BY_THREADS[probe.candidate.tweaks.get("threads")]
        row = made_row(probe.size, time_s, time_p99_s=time_s, elapsed_s=cost_s, verification=None, weights=self.weights)
        row |= {"status": "ok" if gain else "mismatch", "precision": traits.precision, "optimize": traits.optimize}
        if probe.baseline:
            row["speedup"] = probe.size / time_s / (probe.baseline.size / probe.baseline.row["time_s"])
            row["verdict"] = "faster" if row["speedup"] > 1 else "same"
            row["verification"] = "passed" if probe.confirms else "screened"
            if not gain:
                row["verification"] = "failed"
        return row

    def spend_time_on(self, probe):
        cost_s = PROBE_S[probe.candidate.traits.cost] * (3 if probe.confirms else 1)
        allowed_s = self.budget.for_confirming_s if probe.confirms else self.budget.for_a_probe_s
        if not self.prober.probes:
            allowed_s = math.inf
        self.spent_s += max(0, min(cost_s, allowed_s))
        if cost_s > allowed_s:
            raise OutOfTime
        return cost_s


def test_sizes_rise_only_while_throughput_does():
    world = World({"fp32 default": 1})
    assert world.search.run().winner["input_shape"] == [8]
    assert world.prober.sizes == [1, 2, 4, 8, 16, 32, 8]


def test_a_limit_that_stops_the_rise_is_approached():
    result = World({"fp32 default": 1}, limits=Limits(memory_bytes=30), step_s=lambda size: 1 + size / 100).search.run()
    assert 24 <= result.winner["input_shape"][0] <= 30


def test_a_setting_can_meet_a_latency_that_the_users_own_cannot():
    result = World({"fp32 default": 1, "fp32 openvino": 4}, limits=Limits(latency_s=0.013)).search.run()
    assert (result.winner["optimize"], result.winner["input_shape"]) == ("openvino", [4])


@pytest.mark.parametrize(
    ("gains", "reason"),
    [
        ({"int8 openvino": 6, "fp32 compile": 1.3}, Skip.TOO_FAR_TO_COMPILE),
        ({"amp_bf16 default": None, "amp_bf16 compile": 2}, Skip.PRECISION_LOST),
        ({"fp32 openvino": 1.8, "fp32 compile": 1.1, "fp32 aot": 1.2}, Skip.COMPILE_LOST),
    ],
)
def test_a_compile_is_not_paid_for_where_it_cannot_win(gains, reason):
    last = World({"fp32 default": 1} | gains).search.run().candidates[-1]
    assert last.skipped is reason and not last.probes


def test_a_compile_is_paid_for_where_it_may_win():
    result = World({"fp32 default": 1, "fp32 openvino": 1.5, "fp32 compile": 1.9}).search.run()
    assert result.winner["optimize"] == "compile"


@pytest.mark.parametrize("users_own", ["fp32 default", "int8 default"])
def test_int8_is_not_tried_on_untrained_weights(users_own):
    result = World({users_own: 1, "int8 openvino": 3}, weights="random").search.run()
    (hint,) = result.hints
    assert result.candidates[1].skipped is Skip.UNTRAINED and "model.checkpoint" in hint


def test_on_a_cpu_without_bf16_it_is_tried_only_if_the_user_has_fixed_it(monkeypatch):
    monkeypatch.setattr(prospects, "computes_in_bf16", lambda: False)
    assert World({"fp32 default": 1, "amp_bf16 openvino": 3}).search.run().candidates[1].skipped is Skip.NO_BF16
    assert World({"amp_bf16 default": 1, "amp_bf16 openvino": 3}).search.run().winner["optimize"] == "openvino"


@pytest.mark.parametrize(
    ("budget_s", "mode"),
    [
        *((budget_s, "default") for budget_s in (1, 10, 30, 60)),
        *((budget_s, "openvino") for budget_s in (100, 150, 300)),
        *((budget_s, "compile") for budget_s in (600, 2000)),
    ],
)
def test_any_budget_is_kept_and_gives_an_answer(budget_s, mode):
    world = World({"fp32 default": 1, "fp32 openvino": 1.5, "fp32 compile": 1.9}, budget_s)
    assert world.search.run().winner["optimize"] == mode
    assert world.spent_s <= max(budget_s, PROBE_S[Cost.NONE])


def test_a_ladder_is_followed_while_it_gains():
    result = World({"fp32 default": 1}, ladders=[[{"threads": 4}, {"threads": 2}, {"threads": 1}]]).search.run()
    drops = [candidate.dropped for candidate in result.candidates[1:]]
    assert drops == [None, Drop(DropCause.NO_FASTER, "no faster (1.20x)")]
    assert result.winner["speedup"] == pytest.approx(1.5)


def test_a_leader_that_scores_too_low_gives_way_to_one_that_was_far_behind():
    def score_drop(row, baseline_row):
        return "it scores less" if row["precision"] == "int8" else None

    gains = {"fp32 default": 1, "amp_bf16 openvino": 1.2, "fp32 openvino": 1.5, "int8 openvino": 4}
    result = World(gains, score_drop=score_drop).search.run()
    assert (result.winner["precision"], result.winner["optimize"]) == ("fp32", "openvino")
    causes = [candidate.dropped and candidate.dropped.cause for candidate in result.candidates]
    assert causes == [None, DropCause.CLEARLY_SLOWER, None, DropCause.NOT_CONFIRMED]
    assert "int8 openvino" not in [point.name for point in result.front]


def test_the_probes_for_other_jobs_are_at_the_baselines_best_size_and_have_not_run():
    world = World({"fp32 default": 1, "int8 openvino": 6, "fp32 openvino": 2, "fp32 compile": 1.3}, weights="random")
    probes = world.search.screening_probes()
    assert [(probe.candidate.name, probe.size) for probe in probes] == [("fp32 openvino", 8), ("fp32 compile", 8)]
    assert set(world.prober.names) == {"fp32 default"}


def test_jobs_that_ran_side_by_side_are_charged_once():
    budget = Budget(100, clock=lambda: 0)
    jobs = [("7", 10), ("7", 5), ("8_0", 20), ("8_1", 12), ("8_1", 12)]
    budget.charge({"slurm_job_id": job, "elapsed_s": seconds} for job, seconds in jobs)
    assert budget.spent_s == 15 + 24


def test_sizes_are_ranked_by_items_whatever_the_first_input_is():
    small = made_row(1, 1, input_shape=[[9, 9], [1, 9, 64]])
    large = made_row(8, 2, input_shape=[[9, 9], [8, 9, 64]])
    assert work_rate(large) == 4 * work_rate(small)


def test_latency_is_the_p99_losers_go_early_and_luck_does_not_win():
    def row_for(probe):
        if probe.candidate.name == "loser":
            return made_row(probe.size, 99, speedup=0.3, verdict="slower")
        luck_s = 1 if probe.candidate.name == "lucky" and probe.baseline is None else 0
        return made_row(probe.size, 10 + probe.size - luck_s, speedup=1, verdict="inconclusive")

    prober = FakeProber(row_for)
    result = search_of(["plain", "loser", "lucky"], prober, SizeRange(1, 100), Limits(latency_s=40)).run()
    assert [candidate.largest for candidate in result.candidates] == [10, None, 11]
    assert prober.names.count("loser") == 1 and prober.names[-2:] == ["lucky", "plain"]
    assert result.winner["input_shape"] == [10]


def tuned(ranges, status="error", latency_s=None):
    """Each setting works within its range. The later ones are faster."""

    def row_for(probe):
        index = probe.candidate.index
        if probe.size not in ranges[index]:
            return made_row(probe.size, 0, status=status, error="Broken.", verification=None)
        return made_row(probe.size, (100 + probe.size) / 3**index, verdict="faster")

    return search_of(list(map(str, ranges)), FakeProber(row_for), SizeRange(1, 4096), Limits(latency_s=latency_s)).run()


@pytest.mark.parametrize("status", ["error", "mismatch", "crashed"])
@pytest.mark.parametrize("works", [range(1, 38), range(2, 3), range(3, 1000), range(40, 4097)])
def test_both_bounds_are_exact_whatever_the_failure(works, status):
    result = tuned([works], status)
    (only,) = result.candidates
    assert (only.smallest, only.largest, result.winner["input_shape"]) == (works[0], works[-1], [works[-1]])


def test_a_limit_between_the_smallest_size_and_the_next_doubling():
    assert tuned([range(5, 100)], latency_s=2 * 106).candidates[0].largest == 6
    assert tuned([range(5, 100)], latency_s=2 * 104).note == NOTHING_FITS


def test_a_budget_that_ends_while_the_smallest_size_is_sought_still_gives_an_answer():
    def row_for(probe):
        if 4 in prober.sizes:
            raise OutOfTime
        return made_row(probe.size, 1, status="ok" if probe.size >= 3 else "error", verification=None)

    prober = FakeProber(row_for)
    result = search_of(["picky"], prober, SizeRange(1, 64, finds_largest=False)).run()
    assert prober.sizes == [1, 2, 4] and result.winner["batch_size"] == 4


@pytest.mark.parametrize("status", ["error", "unsupported", "timeout"])
def test_a_setting_that_fails_at_the_first_ones_best_size_keeps_its_smaller_ones(status):
    result = tuned([range(1, 101), range(1, 71), range(0)], status)
    assert [candidate.largest for candidate in result.candidates] == [100, 70, None]
    assert result.winner["input_shape"] == [70] and len(result.candidates[2].probes) == 2


def test_an_unsupported_setting_is_named_as_such_also_behind_a_size_that_is_too_small():
    def row_for(probe):
        if probe.size == 1:
            return made_row(1, 1, status="error", error="At 1.")
        if probe.candidate.name == "half":
            return made_row(probe.size, 1, status="unsupported", error=f"At {probe.size}.")
        return made_row(probe.size, 1)

    half, full = search_of(["half", "full"], FakeProber(row_for), SizeRange(1, 8)).run().candidates
    assert (half.dropped, list(half.probes)) == (Drop(DropCause.FAILED, "unsupported: At 2."), [1, 2])
    assert (full.smallest, full.largest) == (2, 8)


def test_a_broken_model_is_not_said_to_be_too_large_and_is_soon_given_up():
    result = tuned([range(0), range(0)])
    assert [list(candidate.probes) for candidate in result.candidates] == [[1, 2, 4, 8, 16, 32, 64], [1]]
    assert result.note == NOTHING_RAN and result.candidates[0].dropped == Drop(DropCause.FAILED, "error: Broken.")


def test_on_cuda_the_limit_counts_the_cache_and_the_context():
    on_gpu = made_row(1, 1, device="cuda:0", peak_memory_bytes=1, reserved_memory_bytes=10, context_memory_bytes=500)
    assert memory_needed(on_gpu) == 510 and Limits(memory_bytes=509).broken_by(on_gpu)
