"""When `tune` replays the user's calls, and what it then asks of real workers."""

import json
import shlex
from pathlib import Path

import pytest

from bench_runner.config.compose.composer import Composer
from bench_runner.config.planning.planner import plan_sweep
from bench_runner.config.setting import Setting
from bench_runner.core.errors import UsageError
from bench_runner.memory.fit import plan_fit
from bench_runner.report.tuning import typed_setting
from bench_runner.store.rows import sweep_rows
from bench_runner.tuning.advice import advise
from bench_runner.tuning.candidates import BY_LENGTH, ROUTES, Baseline
from bench_runner.tuning.options import TuneOptions
from bench_runner.tuning.plan import plan_search
from bench_runner.tuning.probe import Probe
from bench_runner.tuning.probe_config import ProbeConfig
from bench_runner.tuning.stored import answer_of, plan_from_json, plan_to_json
from bench_runner.tuning.traits import candidates_of
from tests.harness import needs, write
from tests.tuning.fake_prober import made_row

MODELS = Path(__file__).with_name("tuned_models.py")
EAGER = ["precision=fp32", "optimize=default"]


@pytest.fixture
def on_lines():
    """Planning reads only the model's config."""
    write("bert/config.json", json.dumps({"architectures": ["BertForSequenceClassification"], "vocab_size": 8}))
    write("lines.txt", "short\na longer line\nand the longest of all")
    write("alike.txt", "one\ntwo")
    return ["device=cpu", "model=hf", "model.name=bert", "verify.input=lines.txt"]


def planned(*overrides, **options):
    return plan_search(Composer(), overrides, TuneOptions(**options))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("typed", "options", "benchmark"),
    [
        ([], {}, "replay"),
        (["batch_size=8"], {"budget_s": 60}, "replay"),
        (["suite=replay"], {}, "replay"),
        (["verify.input=alike.txt", "suite.replay.batch_sizes=[1,2]"], {}, "replay"),
        (["verify.input=alike.txt"], {}, "inference"),
        (["verify.input=null"], {}, "inference"),
        (["suite=inference"], {}, "inference"),
        (["chunk_size=16"], {}, "inference"),
        ([], {"over": "batch_size"}, "inference"),
        ([], {"max_size": 4}, "inference"),
    ],
)
def test_input_of_many_sizes_is_replayed_unless_the_user_asks_for_sizes(on_lines, typed, options, benchmark):
    plan = planned(*on_lines, *EAGER, *typed, **options)
    assert plan.benchmark == benchmark
    assert (plan.most == 1) is (benchmark == "replay")
    assert plan_from_json(plan_to_json(plan)) == plan


@pytest.mark.quick
def test_a_search_of_sizes_is_refused_on_a_replay(on_lines):
    with pytest.raises(UsageError, match="Drop --over"):
        planned(*on_lines, "suite=replay", over="chunk_size")
    with pytest.raises(UsageError, match="suite=inference"):
        plan_fit(Composer(), [*on_lines, "suite=replay"])


@pytest.mark.quick
@needs("onnxruntime")
def test_a_routed_probe_keeps_the_typed_requests_and_its_printed_setting_can_be_typed(on_lines):
    plan = planned(*on_lines, "batch_size=8", "precision=fp32", "optimize=default,onnxruntime")
    eager, runtime = candidates_of(plan)
    eager.probes[1] = made_row(8, time_s=100)
    routes = [{"from_size": 0, "mode": "eager"}, {"from_size": 256, "mode": "onnxruntime"}]
    probe = Probe(runtime.tweaked({BY_LENGTH: True, ROUTES: routes}), 1, Baseline(eager, 1))
    probe_config = ProbeConfig(probe=probe, plan=plan, song=None, float_layers=None, budget_s=60, timeout_s=None)
    config = probe_config.experiment().config
    assert (config.batch_size, config.baseline.batch_size, config.variants) == (8, None, None)
    assert config.baseline.enabled and config.baseline.setting == Setting()
    typed = plan_sweep([*on_lines, "suite=replay", *shlex.split(typed_setting(config.setting))])
    assert typed.config.setting == config.setting


@pytest.mark.quick
@pytest.mark.parametrize(("slack_s", "timing"), [(0, (4, 3)), (50, (10, "auto"))])
def test_a_confirmation_takes_more_pairs_if_the_budget_has_room(on_lines, slack_s, timing):
    plan = planned(*on_lines, *EAGER, "timing.budget_s=30", budget_s=120)
    (eager,) = candidates_of(plan)
    eager.probes[1] = made_row(1, time_s=10)
    probe = Probe(eager.tweaked({BY_LENGTH: True}), 1, Baseline(eager, 1), confirms=True)
    options = {"song": None, "float_layers": None, "budget_s": 120, "timeout_s": None, "slack_s": slack_s}
    config = ProbeConfig(probe=probe, plan=plan, **options).experiment().config
    assert (config.timing.budget_s, config.timing.processes) == timing


@pytest.mark.quick
@pytest.mark.parametrize(
    ("typed", "extends"), [([], True), (["timing.budget_s=5"], False), (["suite=inference"], False)]
)
def test_only_a_replay_with_no_timing_of_the_users_extends_its_claim(on_lines, typed, extends):
    assert planned(*on_lines, *typed).extends_claim is extends


def test_a_generator_is_replayed_and_split_by_length(cli, store):
    model = ["model=custom", f"model.target={MODELS}:Pools", f"model.example={MODELS}:requests"]
    out, err = cli("tune", "device=cpu", "threads=1", "timing.processes=3", *model, *EAGER, "--max-latency", "100ms")
    sweep = store.latest_sweep()
    best = answer_of(sweep)["best"]
    assert (best["by_length"], best["calls"], best["verification"]) == (True, 12, "passed")
    assert best["speedup"] == pytest.approx(3 / 2.2, rel=0.01)
    assert best["call_p99_s"] == pytest.approx(1e-4 * 720, rel=0.03)  # The user's own takes 120 ms.
    assert "suite=replay" in err and "optimize.by_length=true" in out and "items/s" not in out
    rows = sweep_rows(store, sweep)
    assert [row["verification"] for row in rows] == [None, "screened", "passed"]
    assert [choice.row["run_id"] for choice in advise(rows)[0].choices] == [best["run_id"]]
