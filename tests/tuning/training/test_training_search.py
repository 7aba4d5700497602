"""The search of a training script, on made-up runs with a known best setting."""

import math
import random
from dataclasses import replace

import pytest

from bench_runner.portable.train_setting import LoaderSetting, TrainSetting
from bench_runner.report.training_lines import lines_for
from bench_runner.run.listener import Listener
from bench_runner.scripts.failures import ScriptError
from bench_runner.tuning.training.facts import BATCHES, LoaderFacts, TrainingFacts
from bench_runner.tuning.training.plan import TrainingLimits
from bench_runner.tuning.training.result import Outcome
from bench_runner.tuning.training.runs import TimedTraining
from bench_runner.tuning.training.search import search
from bench_runner.tuning.training.session import TrainingSession
from bench_runner.tuning.training.speed import Pair, Window
from bench_runner.verify.curves.curves import LOSS, TrainingRun
from bench_runner.verify.curves.judging import CannotProve

pytestmark = pytest.mark.quick
FACTS = TrainingFacts(
    cores=8,
    threads=8,
    halves=["bf16"],
    modules=["Net"],
    batch_size=32,
    has_convolutions=True,
    has_blocks_to_checkpoint=True,
    has_optimizer=True,
    optimizer_kernels=["fused"],
)


class Script:
    """A step computes for 0.1 s. bf16 halves that, compiling takes a fifth off, and other changes are slower."""

    load_s = 0.0
    length = math.inf
    compiling_s = 40.0

    def __init__(self, **behaviour):
        vars(self).update(behaviour)
        self.now_s = 0.0

    def baseline(self, steps, seconds, least_s, most_s):
        step_s = 0.1 + self.load_s
        return self.run(TrainSetting(), int(min(max(steps, least_s / step_s), most_s / step_s)))

    def replica(self, replica, steps, seconds):
        return self.run(TrainSetting(), steps, noise=replica.jitter, seed=replica.seed)

    def tuned(self, setting, target, steps, seconds):
        if setting.channels_last:
            raise ScriptError("Traceback\nRuntimeError: view size is not compatible")
        if setting.compile and self.compiling_s > seconds:
            self.now_s += 1.5 * seconds
            return TimedTraining(training=TrainingRun(), ends_s=[], wall_s=seconds)
        return self.run(setting, steps, noise=2**-8 if setting.autocast else 0, seed=99)

    def loss(self, setting, step):
        return 10 / (10 + step)

    def update_s(self, setting):
        return 0.01 if setting.optimizer else 0.0

    def batch(self, workers, step):
        return str(step)

    def run(self, setting, steps, noise=0.0, seed=0):
        compute_s = 0.1 * (0.5 if setting.autocast else 1) * (0.8 if setting.compile else 1)
        compute_s *= 1.1 ** sum(map(bool, (setting.threads, setting.checkpointing)))
        compute_s *= 1.3 if setting.accumulate > 1 else 1
        update_s = self.update_s(setting)
        compute_s += update_s
        workers = setting.loaders.get("items", LoaderSetting()).num_workers or 0
        wait_s = max(0.0, self.load_s / workers - compute_s) if workers else self.load_s
        start_s = 3.0
        if setting.compile:
            start_s += self.compiling_s
            self.compiling_s = 5.0
        taken = range(1, int(min(steps, self.length)) + 1)
        chance = random.Random(seed)
        losses = [(step, self.loss(setting, step) * (1 + noise * chance.uniform(-1, 1))) for step in taken]
        data = {BATCHES.format("items"): [(step, self.batch(workers, step)) for step in taken]}
        ends_s = [start_s + step * (compute_s + wait_s) for step in taken]
        self.now_s += ends_s[-1]
        loader = LoaderFacts(workers=0, prefetch_factor=None, is_persistent=False, is_pinned=False, place="train.py:9")
        return TimedTraining(
            training=TrainingRun({LOSS: losses}, data),
            ends_s=ends_s,
            updates_s=[step * update_s for step in taken],
            wall_s=ends_s[-1],
            has_finished=self.length < steps,
            peak_memory_bytes=int(1000 * (1 - 0.5 * setting.checkpointing) / setting.accumulate),
            facts=replace(FACTS, loaders={"items": replace(loader, wait_s=wait_s * len(taken), epoch_steps=[1])}),
        )


def tune(script, **limits):
    return search(TrainingSession(script, TrainingLimits(**limits), clock=lambda: script.now_s), Listener())


def outcomes(result):
    return {trial.change: trial.outcome for trial in result.trials}


def test_the_claim_is_the_steady_gain_with_the_steps_after_which_compiling_has_paid():
    result = tune(Script())
    assert result.setting == TrainSetting(autocast="bf16", compile="whole")
    assert outcomes(result)["channels_last"] is Outcome.FAILS
    claim = result.claim
    assert (claim.speedup, claim.steps_per_s, claim.baseline_steps_per_s) == pytest.approx((2.5, 25, 10))
    assert claim.pays_after_steps == math.ceil(5 / 0.06)
    assert claim.first_pays_after_steps == math.ceil(40 / 0.06)
    assert result.curve.steps == claim.steps == 300


def test_a_starved_loader_gets_workers_for_the_faster_model():
    result = tune(Script(load_s=0.3), modes=["default"])
    assert result.setting.autocast and result.setting.loaders["items"].num_workers >= 6
    assert result.claim.speedup == pytest.approx(0.4 / 0.05)


@pytest.mark.parametrize(
    "batch", [lambda workers, step: f"{workers} {step}", lambda workers, step: str(-(-step // (workers or 1)))]
)
def test_workers_that_change_the_data_are_refused(batch):
    result = tune(Script(load_s=0.3, batch=batch))
    assert not result.setting.loaders
    assert [trial.speedup > 2 for trial in result.trials if trial.outcome is Outcome.OTHER_DATA] == [True]


def test_a_change_that_trains_another_model_is_dropped_and_the_rest_proven():
    result = tune(Script(loss=lambda setting, step: 10 / (10 + (min(step, 60) if setting.autocast else step))))
    assert result.setting == TrainSetting(compile="whole")
    assert result.claim.speedup == pytest.approx(1.25)
    assert [setting.autocast for setting, _ in result.refused_curves] == ["bf16"]


def test_a_short_script_is_not_compiled_and_typed_keys_limit_the_search():
    assert tune(Script(length=200)).setting == TrainSetting(autocast="bf16")
    result = tune(Script(), precisions=["fp32"], modes=["default"], threads=[8])
    assert (result.setting, result.claim, list(outcomes(result))) == (TrainSetting(), None, ["the fused optimizer"])


@pytest.mark.parametrize("budget_s", [120, 300, 600])
def test_the_budget_is_kept_and_the_proof_says_what_it_covered(budget_s):
    script = Script(compiling_s=2000)
    result = tune(script, budget_s=budget_s, steps=10_000)
    assert result.setting == TrainSetting(autocast="bf16")
    assert budget_s / 3 < result.curve.steps < budget_s
    assert script.now_s <= budget_s


@pytest.mark.parametrize(
    ("limit", "needs"),
    [(1000, {}), (800, {"checkpointing": 0.5}), (500, {"checkpointing": 1.0}), (130, {"accumulate": 8})],
)
def test_the_cheapest_way_to_fit_is_taken_even_if_it_is_slower(limit, needs):
    result = tune(Script(), memory_bytes=limit, precisions=["fp32"], modes=["default"])
    assert (result.setting, result.problem) == (TrainSetting(**needs), None)


def test_a_machine_that_slows_down_for_one_run_hides_no_gain():
    class Drifting(Script):
        def tuned(self, setting, target, steps, seconds):
            run = super().tuned(setting, target, steps, seconds)
            if str(setting) in self.seen:
                return run
            self.seen.add(str(setting))
            slowdown = 1.4 if setting.optimizer else 1.9
            ends_s, updates_s = ([slowdown * time_s for time_s in times] for times in (run.ends_s, run.updates_s))
            return replace(run, ends_s=ends_s, updates_s=updates_s)

    script = Drifting(seen=set(), update_s=lambda setting: 0.001 if setting.optimizer else 0.01)
    assert tune(script, modes=["default"]).setting == TrainSetting(autocast="bf16", optimizer="fused")


def test_nothing_fits():
    result = tune(Script(), memory_bytes=10)
    assert result.problem and not result.claim


@pytest.mark.parametrize(
    "behaviour",
    [
        {"loss": lambda setting, step: math.nan if step > 20 else 1.0},
        {"loss": lambda setting, step: 1.1**step},
        {"batch": lambda workers, step: str(random.SystemRandom().random())},
    ],
)
def test_a_baseline_that_diverges_or_cannot_be_replayed_is_an_error(behaviour):
    with pytest.raises(CannotProve):
        tune(Script(**behaviour))


def test_the_lines_name_each_change():
    loaders = {"items": LoaderSetting(num_workers=3)}
    setting = TrainSetting(
        autocast="fp16", compile="blocks", optimizer="fused", accumulate=4, threads=2, loaders=loaders
    )
    text = "\n".join(lines_for(setting, Script().run(TrainSetting(), 1).facts, with_places=False))
    compile(text, "lines", "exec")
    for part in ("num_workers=3", "fused=True", "set_num_threads(2)", "GradScaler", "float16", "tensor_split(4)"):
        assert part in text
    assert "train.py" not in text


@pytest.mark.parametrize("steps", [41, 45, 50])
def test_a_full_queue_and_workers_that_deliver_together_flatter_no_run(steps):
    """An item takes 1 s, and eight workers have 16 ready when the first step, which compiles for 30 s, ends."""
    plain = Script(load_s=0.9).run(TrainSetting(), steps)
    fast = replace(plain, ends_s=[30 + max(0, math.ceil((step - 16) / 8)) for step in range(1, steps + 1)])
    window = Window.of(plain.facts, TrainSetting(loaders={"items": LoaderSetting(num_workers=8)}))
    assert Pair.of(plain, fast, window).speedup == pytest.approx(8)
