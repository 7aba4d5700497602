"""The search's policy on calls of many sizes, and how it orders its candidates and shares its time."""

import math

import pytest

from bench_runner.tuning import prospects
from bench_runner.tuning.budget import Budget, OutOfTime
from bench_runner.tuning.candidates import BY_LENGTH, ROUTES, SETTING_TWEAKS, Candidate, Cost, Skip, Traits
from bench_runner.tuning.limits import Limits
from bench_runner.tuning.search import Search
from bench_runner.tuning.sizing import SizeRange
from tests.tuning.fake_prober import FakeProber, made_row

pytestmark = pytest.mark.quick

RANGES = [(8, 50), (200, 400), (900, 4000)]  # Each takes a second in the user's own setting.
COSTS = {"default": Cost.NONE, "channels_last": Cost.NONE, "compile": Cost.COMPILE}
SAME = (1, 1, 1)


def traits_of(name, is_optional):
    precision, optimize = name.split()
    cost = COSTS.get(optimize, Cost.EXPORT)
    return Traits(
        precision,
        optimize,
        cost=cost,
        is_optional=is_optional,
        computes_in=precision.removeprefix("amp_").partition("_")[0],
        mode="eager" if cost == Cost.NONE else optimize,
        takes_any_size=optimize != "jit",
    )


class Mix:
    """Settings with a known speed-up in each of `RANGES`. Splitting by length multiplies it, and None is wrong."""

    def __init__(self, gains, splitting=None, budget_s=None, probe_s=None, limits=None, is_listed=False, **columns):
        self.gains = {"fp32 default": SAME} | gains
        self.splitting = splitting or {}
        self.probe_s = probe_s or {}
        self.columns = {"weights": "checkpoint", "convolution_share": 0.0} | columns
        self.spent_s = 0.0
        self.budget = Budget(budget_s, clock=lambda: self.spent_s)
        self.prober = FakeProber(self.row_for)
        candidates = [
            Candidate(index, name, traits_of(name, is_optional=index > 0 and not is_listed))
            for index, name in enumerate(self.gains)
        ]
        self.search = Search(
            candidates,
            self.prober,
            sizes=SizeRange(1, 1, finds_largest=False, is_searched=False),
            limits=limits or Limits(),
            budget=self.budget,
            setting_tweaks=SETTING_TWEAKS,
        )

    def speedup_in(self, candidate, number):
        routes = [route for route in candidate.tweaks.get(ROUTES, ()) if route["from_size"] <= RANGES[number][0]]
        name = candidate.plain_name
        if routes and routes[-1]["mode"] == "eager":
            return 1
        if routes:
            name = f"{candidate.traits.precision} {routes[-1]['mode']}"
        return self.gains[name][number] * (self.splitting[name] if BY_LENGTH in candidate.tweaks else 1)

    def row_for(self, probe):
        candidate = probe.candidate
        elapsed_s = self.spend_time_on(probe)
        if BY_LENGTH in candidate.tweaks and self.splitting[candidate.plain_name] is None:
            return made_row(1, 1, status="unsupported", error="It changes the results.", verification=None)
        speedups = [self.speedup_in(candidate, number) for number in range(len(RANGES))]
        time_s = sum(1 / speedup for speedup in speedups)
        row = made_row(1, time_s, calls=30, call_p99_s=0.1 / speedups[-1], elapsed_s=elapsed_s, **self.columns)
        row |= {"throughput": 30 / time_s, "verification": None, "name": candidate.name, "tweaks": candidate.tweaks}
        row["by_size"] = [
            {"from_size": low, "to_size": high, "calls": 10, "time_s": 1 / speedup, "speedup": speedup}
            for (low, high), speedup in zip(RANGES, speedups, strict=True)
        ]
        if probe.baseline and candidate is not probe.baseline.candidate:
            row["speedup"] = len(RANGES) / time_s
            row["verdict"] = "faster" if row["speedup"] > 1 else "slower"
            row["verification"] = "passed" if probe.confirms else "screened"
        return row

    def spend_time_on(self, probe):
        cost_s = self.probe_s.get(probe.candidate.plain_name, 10)
        allowed_s = self.budget.for_confirming_s if probe.confirms else self.budget.for_a_probe_s
        if not self.prober.probes:
            allowed_s = math.inf
        self.spent_s += min(cost_s, allowed_s)
        if cost_s > allowed_s:
            raise OutOfTime
        return cost_s


@pytest.mark.parametrize(
    ("gains", "name"),
    [
        ({"fp32 openvino": (2, 2, 2)}, "fp32 openvino"),
        ({"fp32 openvino": (2, 2, 0.7)}, "fp32 openvino+eager_from_600"),
        ({"fp32 openvino": (0.2, 2, 2)}, "fp32 openvino+eager_from_0+openvino_from_100"),
        ({"fp32 openvino": (1, 2, 2), "fp32 onnxruntime": (3, 1, 0.7)}, "fp32 onnxruntime+openvino_from_100"),
        ({"fp32 openvino": (1, 2, 2), "fp32 compile": (3, 1, 0.7)}, "fp32 openvino"),
        ({"fp32 openvino": (1, 2, 2), "int8 onnxruntime": (3, 1, 1)}, "fp32 openvino"),
        ({"fp32 openvino": (0.5, 0.9, 0.8)}, "fp32 default"),
    ],
)
def test_each_size_goes_where_it_is_fastest_among_the_modes_that_can_share_routes(gains, name):
    mix = Mix(gains)
    assert mix.search.run().winner["name"] == name
    assert mix.prober.probes[-1].confirms and set(mix.prober.sizes) == {1}


def test_a_gain_within_the_noise_gets_no_probe():
    mix = Mix({"fp32 openvino": (1.5, 1.5, 1.5), "fp32 onnxruntime": (1.7, 1.4, 1.4)})
    mix.search.run()
    assert not any(ROUTES in probe.candidate.tweaks for probe in mix.prober.probes)


def test_a_gpu_tries_a_second_program_and_keeps_it_only_if_it_gains():
    mix = Mix({"fp32 tensorrt": (2, 2, 2)}, device="cuda:0", reserved_memory_bytes=1)
    assert mix.search.run().winner["name"] == "fp32 tensorrt"
    assert "fp32 tensorrt+tensorrt_from_179" in mix.prober.names


RUNTIMES = {"fp32 openvino": (1.5, 1.5, 1.5), "fp32 onnxruntime": (1.2, 1.2, 1.2)}


def splitting(eager, openvino, onnxruntime):
    return {"fp32 default": eager, "fp32 openvino": openvino, "fp32 onnxruntime": onnxruntime}


def test_where_splitting_holds_the_runtimes_are_screened_only_with_it():
    mix = Mix(RUNTIMES, splitting(1.4, 1.1, 2), padding_share=0.5)
    assert mix.search.run().winner["name"] == "fp32 onnxruntime+by_length"
    assert mix.prober.names[1:-1] == ["fp32 by_length", "fp32 openvino+by_length", "fp32 onnxruntime+by_length"]


@pytest.mark.parametrize(
    ("gains", "options", "name", "tries"),
    [
        (splitting(1.4, 2, 2), {"padding_share": 0.02}, "fp32 openvino", 0),
        (splitting(None, 2, 2), {"padding_share": 0.5}, "fp32 openvino", 1),
        (splitting(1.0, 2, 2), {"padding_share": 0.5}, "fp32 openvino+by_length", 3),
        (splitting(1.1, 0.9, 0.9), {"padding_share": 0.5}, "fp32 openvino", 3),
        (splitting(1.4, 2, 2), {"padding_share": 0.5, "is_listed": True}, "fp32 openvino+by_length", 3),
    ],
)
def test_where_splitting_is_in_doubt_the_leader_decides(gains, options, name, tries):
    mix = Mix(RUNTIMES, gains, **options)
    assert mix.search.run().winner["name"] == name
    assert sum(BY_LENGTH in probe.candidate.tweaks for probe in mix.prober.probes) == tries


def test_the_jobs_of_an_array_screen_with_splitting_too():
    probes = Mix(RUNTIMES, splitting(1.4, 1, 1), padding_share=0.5).search.screening_probes()
    assert [probe.candidate.name for probe in probes] == ["fp32 openvino+by_length", "fp32 onnxruntime+by_length"]


def test_the_limit_on_latency_is_for_a_call():
    gains = {"fp32 openvino": (9, 9, 1.1), "fp32 compile": (1, 1, 2)}
    assert Mix(gains, limits=Limits(latency_s=0.06)).search.run().winner["name"] == "fp32 compile"


EVERYTHING = dict.fromkeys(
    [
        *("fp32 channels_last", "fp32 openvino", "int8 openvino", "int8_dynamic openvino", "fp32 compile", "fp32 jit"),
        *("fp32 onnxruntime", "int8 onnxruntime", "int8_dynamic onnxruntime"),
    ],
    (1.2, 1.2, 1.2),
)


@pytest.mark.parametrize(
    ("convolution_share", "first", "second"), [(0, "int8_dynamic", "int8"), (0.9, "int8", "int8_dynamic")]
)
def test_each_runtime_is_tried_in_fp32_and_then_in_the_int8_that_suits_the_model(convolution_share, first, second):
    mix = Mix(EVERYTHING, convolution_share=convolution_share)
    skipped = {candidate.name: candidate.skipped for candidate in mix.search.run().candidates if candidate.skipped}
    runtimes = [f"{precision} {mode}" for precision in ("fp32", first, second) for mode in ("openvino", "onnxruntime")]
    assert mix.prober.names[-8:-1] == [*runtimes, "fp32 compile"]
    assert skipped.pop("fp32 jit") is Skip.ONE_SIZE_ONLY
    assert skipped == ({} if convolution_share else {"fp32 channels_last": Skip.NO_IMAGES})


def test_a_slow_probe_leaves_time_for_the_others():
    gains = dict.fromkeys(["fp32 openvino", "int8 openvino", "fp32 onnxruntime", "int8 onnxruntime"], (1.2, 1.2, 1.2))
    mix = Mix(gains | {"int8 onnxruntime": (3, 3, 3)}, budget_s=110, probe_s={"int8 openvino": 500})
    assert mix.search.run().winner["name"] == "int8 onnxruntime"
    assert mix.spent_s <= 110


@pytest.mark.parametrize("eager", ["fp32 channels_last", "amp_bf16 default"])
def test_a_slow_eager_setting_with_a_small_gain_does_not_starve_the_runtimes(eager, monkeypatch):
    monkeypatch.setattr(prospects, "computes_in_bf16", lambda: True)
    probe_s = {"fp32 default": 3, eager: 42}
    mix = Mix({eager: (1.1, 1.1, 1.1)} | RUNTIMES, budget_s=150, probe_s=probe_s, convolution_share=1.0)
    assert mix.search.run().winner["name"] == "fp32 openvino"
    first_confirmation = [probe.confirms for probe in mix.prober.probes].index(True)
    assert set(RUNTIMES) <= set(mix.prober.names[:first_confirmation])


def test_time_that_the_confirmation_leaves_goes_to_a_setting_that_had_none():
    gains = {"fp32 openvino": (1.2, 1.2, 1.2), "fp32 compile": (1.9, 1.9, 1.9)}
    mix = Mix(gains, budget_s=120, probe_s={"fp32 openvino": 20, "fp32 compile": 12})
    result = mix.search.run()
    assert [probe.confirms for probe in mix.prober.probes] == [False, False, True, False, True]
    assert result.winner["name"] == "fp32 compile" and not any(each.skipped for each in result.candidates)


@pytest.mark.parametrize(
    ("confirmed", "winner", "loser"),
    [
        ({"fp32 openvino": 2.8, "fp32 onnxruntime": 3.1}, "fp32 onnxruntime", "fp32 openvino"),
        ({"fp32 openvino": 2.8, "fp32 onnxruntime": 2.7}, "fp32 openvino", "fp32 onnxruntime"),
        ({"fp32 openvino": 3.05}, "fp32 openvino", None),
    ],
)
def test_a_runner_up_is_confirmed_if_the_leaders_probe_was_lucky(confirmed, winner, loser):
    class Lucky(Mix):
        def row_for(self, probe):
            if probe.confirms:
                self.gains[probe.candidate.name] = (confirmed[probe.candidate.name],) * 3
            return super().row_for(probe)

    mix = Lucky({"fp32 openvino": (3.2,) * 3, "fp32 onnxruntime": (3.1,) * 3})
    result = mix.search.run()
    assert [probe.candidate.name for probe in mix.prober.probes if probe.confirms] == list(confirmed)
    assert result.winner["name"] == winner
    dropped = {each.name: each.dropped.text for each in result.candidates if each.dropped}
    assert dropped == ({loser: f"no faster in its confirming run ({confirmed[loser]:.2f}x)"} if loser else {})


@pytest.mark.parametrize(("limit_s", "for_a_claim_s"), [(None, 60), (900, 60), (140, 20)])
def test_a_claim_gets_half_of_the_time_that_is_left_up_to_a_minute(limit_s, for_a_claim_s):
    budget = Budget(limit_s, exports=True, clock=lambda: 0)
    budget.charge_s(100)
    assert budget.for_a_claim_s == for_a_claim_s
