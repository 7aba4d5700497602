"""The curves must tell a change that trains another model from a setting that only rounds differently.

SEED chooses the first weights, the order of the data and the dropout masks. The judge was calibrated on seeds 0 and 1.
"""

import os
from dataclasses import replace
from functools import cache, partial

import pytest
import torch

from bench_runner.verify.curves.judging import JITTER, REPLICAS, judge_curves
from tests.bench.training import chaotic
from tests.bench.training.problems import RECIPES, Setting, train

pytestmark = pytest.mark.benchmark
SEED = int(os.environ.get("SEED", "7"))
TRAINERS = {name: partial(train, recipe) for name, recipe in RECIPES.items()} | chaotic.TRAINERS
STEPS = dict.fromkeys(RECIPES, 200) | dict.fromkeys(chaotic.TRAINERS, 300)

PLANTED = {
    "no momentum": {"momentum": 0.0},
    "no weight decay": {"weight_decay": 0.0},
    "no clipping": {"clip": None},
    "no augmentation": {"augments": False},
    "no scheduler": {"decays_lr": False},
    "no warm-up": {"warmup_steps": 1},
    "no label smoothing": {"label_smoothing": 0.0},
    "gradients never cleared": {"clears_gradients": False},
    "repeated data": {"repeats_data": True},
    "a frozen layer": {"freezes_first_layer": True},
}
BF16 = Setting(autocast=torch.bfloat16)
FP16 = Setting(autocast=torch.float16)
FUSED = Setting(update="fused")
_FOR_ALL = [
    BF16,
    FP16,
    FUSED,
    Setting(update="foreach", other_kernels=True),
    Setting(threads=2),
    Setting(checkpointing=True),
    replace(BF16, update="fused", checkpointing=True),
    replace(FP16, update="fused"),
]
_FOR_EACH = {
    "MLP": [Setting(accumulate=4), Setting(compiles=True)],
    "CNN": [Setting(channels_last=True), replace(BF16, channels_last=True)],
    "transformer": [Setting(accumulate=2), replace(BF16, accumulate=2)],
    "LSTM": [Setting(accumulate=2), replace(BF16, accumulate=2)],
}
RIGHT = [(name, setting) for name in RECIPES for setting in (*_FOR_ALL, *_FOR_EACH[name])]


@pytest.fixture(autouse=True)
def with_gradients():
    with torch.enable_grad():
        yield


@cache
def baseline_run(name, to_skip, replica=0, jitter=0.0, redraws=False):
    return TRAINERS[name](Setting(), STEPS[name], SEED, replica, jitter, redraws, to_skip)


def problem_of(run, name, setting):
    """Returns what the judge says against the run, if anything."""
    to_skip = tuple(run.overflowed)
    redraws = setting.may_redraw and name in ("CNN", "LSTM")  # which have dropout
    jitter = JITTER[setting.rounding]
    replicas = [baseline_run(name, to_skip, number, jitter, redraws) for number in range(1, REPLICAS + 1)]
    return judge_curves(run, baseline_run(name, to_skip), replicas, setting.rounding).problem


def refused_among(cases):
    refused = []
    for name, setting in cases:
        problem = problem_of(TRAINERS[name](setting, STEPS[name], SEED), name, setting)
        if problem:
            refused.append(f"{name}, {setting}: {problem}")
    print(*refused, sep="\n")
    return len(refused)


@pytest.mark.parametrize("setting", [FUSED, BF16], ids=["fp32", "bf16"])
def test_planted_changes_are_caught(row, setting):
    missed = []
    missed_without_digests = []
    for name, recipe in RECIPES.items():
        for change, values in PLANTED.items():
            run = train(replace(recipe, **values), setting, STEPS[name], SEED)
            if not problem_of(run, name, setting):
                missed.append(f"{change} in the {name}")
            if not problem_of(replace(run, data=baseline_run(name, ()).data), name, setting):
                missed_without_digests.append(f"{change} in the {name}")

    def caught(misses):
        total = len(PLANTED) * len(RECIPES)
        return "; missed ".join(filter(None, [f"{total - len(misses)} of {total}", ", ".join(misses)]))

    row(f"Ten changes, each planted in four models, caught under {setting.rounding}", caught(missed), "all", not missed)
    row("The same by the curves alone, with no digests of the batches", caught(missed_without_digests))


def test_right_settings_pass(row):
    refused = refused_among(RIGHT)
    row("Right settings refused", f"{refused} of {len(RIGHT)}", "at most 1", refused <= 1)


def test_right_settings_pass_where_training_is_chaotic(row):
    cases = [(name, setting) for name in chaotic.TRAINERS for setting in (FUSED, BF16, replace(BF16, update="fused"))]
    refused = refused_among(cases)
    row("Right settings refused on chaotic problems", f"{refused} of {len(cases)}", "none", not refused)
