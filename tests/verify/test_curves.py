"""`verify.steps`, from the judge of the curves to the row."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from bench_runner.config.planning.planner import plan_sweep
from bench_runner.core.errors import UsageError
from bench_runner.report.html.curve_charts import write_curves_page
from bench_runner.status import Status
from bench_runner.tuning.budget import Budget
from bench_runner.verify.curves.curves import DISTANCE, GRADIENT_NORM, GROWTH, LOSS, UPDATE_NORM, TrainingRun
from bench_runner.verify.curves.judging import CannotProve, judge_curves
from bench_runner.verify.curves.log import CurveLog
from bench_runner.verify.verification import verify_steps
from tests.fake_workers import in_process_pool, sweep_in_process
from tests.harness import ROOT, VERIFIED

pytestmark = pytest.mark.quick
FILE = f"{ROOT}/tests/verify/learning_models.py"
MODEL = ["model=custom", f"model.target={FILE}:Learner", "model.input=[batch,8]", "model.loss=mse", "batch_size=8"]
TRAIN = [*MODEL, "suite=train", "suite.train.lr=0.05", "verify.steps=40"]
DATA = ["data=custom", f"data.target={FILE}:Points", "data.workers=0"]
EXAMPLE = [word for word in TRAIN if not word.startswith("model.input")] + [f"model.example={FILE}:example"]
OWN_STEP = [word for word in EXAMPLE if not word.startswith("model.loss")] + [f"model.step={FILE}:step", *DATA]


def run_of(loss_at, steps=100):
    return TrainingRun({LOSS: [(step, loss_at(step)) for step in range(1, steps + 1)]})


def checks_of(*overrides, pool=None, **row):
    pool = pool or in_process_pool()
    checks = []
    for experiment in plan_sweep([*VERIFIED, *overrides]).experiments:
        (benchmark,) = experiment.config.suite
        with pool.factory(experiment.config, benchmark) as factory:
            checks.append(verify_steps(factory, {"weights": "factory", "verification": "passed", **row}))
    return checks


def test_the_log_has_the_norms_of_a_known_update():
    weight = torch.tensor([3.0, 4.0])
    log = CurveLog()
    log.follow([weight])
    for _ in range(2):
        weight.grad = torch.tensor([0.0, 2.0])
        log.note_loss(torch.tensor(0.25))
        log.note_loss(torch.tensor(0.5))
        log.note_gradients()
        weight -= 0.5 * weight.grad
        log.end_step()
    last = {name: curve[-1][1] for name, curve in log.run().curves.items()}
    assert last == pytest.approx({LOSS: 0.75, GRADIENT_NORM: 2, UPDATE_NORM: 1, DISTANCE: 2, GROWTH: -1.6})


@pytest.mark.parametrize(("offset", "holds"), [(0.04, True), (0.06, False), (math.nan, False)])
def test_a_run_must_stay_within_the_replicas_spread(offset, holds):
    replicas = [run_of(lambda _, spread=spread: 1 + spread) for spread in (0.002, -0.01, 0.005)]
    verdict = judge_curves(run_of(lambda step: 1 + offset * (step >= 64)), run_of(lambda _: 1.0), replicas, "fp32")
    assert (verdict.problem is None) == holds
    assert verdict.spread == pytest.approx(0.01)


def test_a_setting_that_changes_nothing_may_differ_in_no_step():
    baseline = run_of(lambda _: 1.0)
    run = run_of(lambda step: 1 + 1e-7 * (step == 90))
    assert judge_curves(run, baseline, [baseline], None).problem
    assert not judge_curves(run, baseline, [run_of(lambda step: 1 + 1e-9 * (step == 1))], None).problem


@pytest.mark.parametrize(("norm", "holds"), [(0.24, True), (0.26, False)])
def test_a_clipped_gradient_may_fall_short_of_the_limit_but_not_pass_it(norm, holds):
    def with_last_norm(last):
        return TrainingRun({LOSS: [(1, 1.0), (2, 1.0)], GRADIENT_NORM: [(1, 0.25), (2, last)]})

    verdict = judge_curves(with_last_norm(norm), with_last_norm(0.25), [with_last_norm(0.25)] * 3, "fp32")
    assert (verdict.problem is None) == holds


def test_other_data_is_a_problem_unless_a_replica_has_other_data_too():
    baseline, run, replica = (replace(run_of(float), data={"batches": [(7, digest)]}) for digest in "abc")
    assert "step 7" in judge_curves(run, baseline, [baseline], None).problem
    assert not judge_curves(run, baseline, [replica], None).problem


def test_a_replica_that_diverges_excuses_nothing():
    with pytest.raises(CannotProve):
        judge_curves(run_of(float), run_of(lambda _: 1.0), [run_of(lambda _: math.inf)], "bf16")


def test_many_steps_are_drawn_as_means():
    run = run_of(lambda step: 1000.0 + step, steps=601)
    points = judge_curves(run, run, [], None).points()
    assert [(point["step"], point["loss"]) for point in (points[0], points[-1])] == [(3, 1002), (601, 1601)]


def test_rows_have_their_curves():
    plain, rounded = sweep_in_process(*TRAIN, *DATA, "precision=fp32,amp_bf16")
    assert (plain["status"], plain["verification"], plain["curve_deviation"]) == ("ok", None, 0)
    assert (rounded["status"], rounded["verified_steps"], rounded["curve_data"]) == ("ok", 40, "data")
    assert 0 < rounded["curve_deviation"] < 0.05 and 0 < rounded["curve_spread"] < 0.05
    losses = [point["loss"] for point in rounded["loss_curves"]]
    assert sum(losses[-10:]) < 0.7 * sum(losses[:10])


def test_a_fault_that_single_steps_do_not_show_is_a_mismatch():
    variants = ["+model.kwargs.fault=none,'no scheduler'", "variants=[model.kwargs.fault]"]
    first, faulty = sweep_in_process(*OWN_STEP, *variants)
    assert (first["status"], faulty["status"], faulty["verification"]) == ("ok", "mismatch", "failed")
    parted = [point["step"] for point in faulty["loss_curves"] if point["loss"] != point["baseline"]]
    assert parted[0] == 20  # One step is taken in setting up.


def test_rows_share_the_baselines_runs():
    pool = in_process_pool()
    exact, accumulated, _ = checks_of(
        *EXAMPLE, "suite.train.checkpointing=1", "suite.train.accumulate=1,2,4", pool=pool
    )
    assert (exact.problem, exact.figures["curve_deviation"], exact.figures["curve_data"]) == (None, 0, "model.example")
    assert not accumulated.problem and accumulated.figures["curve_deviation"] > 0
    assert len(pool.asked("train")) == 3 + 1 + 3  # the settings, the baseline and its replicas


@pytest.mark.parametrize("words", [[*TRAIN, *DATA], OWN_STEP], ids=["our step", "own step"])
def test_the_baseline_skips_the_updates_that_overflow_in_fp16(words):
    pool = in_process_pool()
    (check,) = checks_of(*words, "precision=amp_fp16", "+model.kwargs.gain=3", pool=pool, randomness="exactly")
    assert pool.asked("train")[-1].args[-1]["to_skip"]
    assert check.problem is None


def test_accumulation_may_round_differently_also_where_the_baseline_accumulates():
    first, _ = checks_of(*EXAMPLE, "suite.train.accumulate=2,4", "variants=[suite.train.accumulate]", "verify.steps=8")
    assert first.problem is None and first.figures["curve_deviation"] > 0


def test_a_pipeline_without_its_clipping_is_a_mismatch():
    pipeline = [*MODEL, *DATA, "suite=pipeline", "verify.steps=8", "suite.pipeline.clip_grad=0.1,null"]
    clipped, unclipped = checks_of(*pipeline, "variants=[suite.pipeline.clip_grad]")
    assert (clipped.outcome, unclipped.outcome) == ("passed", "failed")


def test_synthetic_batches_are_named():
    (check,) = checks_of(*TRAIN, "verify.steps=3")
    assert check.figures["curve_data"] == "noise" and check.warnings


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["suite.train.lr=100"], "itself diverges"),
        (["+data.kwargs.is_seeded=false"], "cannot be replayed"),
    ],
)
def test_a_baseline_that_proves_nothing_is_an_error(words, cause):
    (check,) = checks_of(*TRAIN, *DATA, *words)
    assert check.status == Status.ERROR and cause in check.problem


@pytest.mark.parametrize("word", ["suite=inference", "verify.steps=0", "verify.steps=1000000", "verify.enabled=false"])
def test_steps_that_cannot_be_taken_are_refused(word):
    with pytest.raises(UsageError, match=r"verify\.steps"):
        plan_sweep([*VERIFIED, *MODEL, "suite=train", "verify.steps=5", word])


def test_the_page_draws_each_verdict_and_keeps_names_as_text():
    baseline = run_of(lambda _: 1.0, steps=3)
    verdict = judge_curves(run_of(float, steps=3), baseline, [run_of(lambda _: 1.25, steps=3)], "fp32")
    write_curves_page(Path("curves.html"), "A script", [("<b>bf16</b>", verdict)])
    page = Path("curves.html").read_text()
    (chart,) = json.loads(re.search(r'<script id="data" type="application/json">(.*?)</script>', page)[1])
    losses, differences = ([trace["y"] for trace in chart["traces"] if trace["yaxis"] == y] for y in ("y", "y2"))
    assert losses == [[1, 1, 1], [1.25, 1.25, 1.25], [1, 1, 1], [1, 2, 3]]
    assert differences[-1] == [0, 1, 2]
    assert "<b>bf16" not in page


@pytest.mark.parametrize(("limit_s", "step_s", "steps"), [(600, 0.01, 200), (600, 1, 18), (60, 1, None), (None, 60, 4)])
def test_a_search_covers_the_steps_that_its_budget_allows(limit_s, step_s, steps):
    probe = {"benchmark": "train", "time_s": step_s / 2, "speedup": 2.0}
    assert Budget(limit_s).curve_steps(probe, {"time_s": step_s}) == steps
