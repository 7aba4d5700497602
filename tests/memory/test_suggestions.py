"""The mixes that are named for a training batch that does not fit."""

from types import SimpleNamespace

import pytest

import bench_runner
from bench_runner.devices.spec import CPU
from bench_runner.memory import suggestions
from bench_runner.memory.extrapolation import Prediction
from bench_runner.memory.need import Overhead
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Status
from tests.harness import config_of, hungry, known, write
from tests.separation.test_msst import TINY, msst

AMPERE = {"device": "cuda:0", "has_tf32": True}
VOLTA = {"device": "cuda:0", "has_tf32": False}
ACCUMULATE = "suite.train.accumulate="
CHECKPOINTING = "suite.train.checkpointing="


def suggested(limit_bytes, *overrides, model=None, device=AMPERE, norms=0, problem=None, breaks_in_amp=False):
    """An item takes 100 bytes, of which checkpointing saves up to 80. Mixed precision halves that."""

    def predictor_for(config):
        options = config.suite["train"]

        def at(batch_size, micro_batches=None):
            if breaks_in_amp and config.precision.autocast:
                raise WorkerFailed(Status.ERROR, "no such kernel")
            items = batch_size / config.world_size / (micro_batches or options.accumulate or 1)
            size = round(items * (100 - 80 * (options.checkpointing or 0)) / (2 if config.precision.autocast else 1))
            return Prediction(size, size, size, {})

        return SimpleNamespace(at=at, kind=CPU, columns={"batch_norm_layers": norms}, smallest_config=lambda: config)

    def judge(predictor, prediction):
        return Overhead().fits(prediction, limit_bytes)

    config = config_of(*(model or known("Scales")), "suite=train", "batch_size=16", *overrides)
    return suggestions.suggest(config, "train", device, predictor_for, judge, check=lambda config: problem)


def peaks(answer):
    return [(mix.overrides, mix.predicted_bytes) for mix in answer.would_fit]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("limit_bytes", "overrides", "expected"),
    [
        (800, [], [("precision=amp_bf16", 800), (f"{ACCUMULATE}2", 800), (f"{CHECKPOINTING}0.75", 640)]),
        (
            400,
            [],
            [
                (f"precision=amp_bf16 {ACCUMULATE}2", 400),
                (f"{ACCUMULATE}4", 400),
                (f"precision=amp_bf16 {CHECKPOINTING}0.75", 320),
                (f"{CHECKPOINTING}1", 320),
            ],
        ),
        (10, [], [(f"precision=amp_bf16 {CHECKPOINTING}1 {ACCUMULATE}16", 10)]),
        (50, ["precision=amp_fp16", f"{ACCUMULATE}2", f"{CHECKPOINTING}1"], [(f"{ACCUMULATE}4", 40)]),
        (20, ["precision=bf16", "world_size=4"], [(f"{CHECKPOINTING}1 {ACCUMULATE}4", 20)]),
        (20, ["precision=bf16", "optimize=compile"], [(f"optimize=default {CHECKPOINTING}1 {ACCUMULATE}16", 20)]),
    ],
    ids=str,
)
def test_the_least_mixes_that_fit_the_cheapest_first(limit_bytes, overrides, expected):
    assert peaks(suggested(limit_bytes, *overrides)) == expected


@pytest.mark.quick
@pytest.mark.parametrize("why", [{"norms": 3}, {"problem": "The output differs."}], ids=str)
def test_no_accumulation_where_batch_statistics_would_change(why):
    answer = suggested(100, **why)
    assert not answer.would_fit and len(answer.notes) == 1
    assert (answer.smallest.overrides, answer.smallest.predicted_bytes) == (f"precision=amp_bf16 {CHECKPOINTING}1", 160)


@pytest.mark.quick
def test_the_precision_is_the_configs_own_or_else_the_devices():
    def precisions(**options):
        words = {word for overrides, _ in peaks(suggested(400, **options)) for word in overrides.split()}
        return {word for word in words if word.startswith("precision=")}

    write("amp.yaml", TINY)
    write("plain.yaml", TINY.replace("use_amp: true", "use_amp: false"))
    assert precisions(device=VOLTA) == precisions(model=msst("amp.yaml")) == {"precision=amp_fp16"}
    assert precisions(model=msst("plain.yaml")) == set()
    in_fp32 = suggested(400, model=msst("amp.yaml"), breaks_in_amp=True)
    assert peaks(in_fp32) == [(f"{ACCUMULATE}4", 400), (f"{CHECKPOINTING}1", 320)] and len(in_fp32.notes) == 1


def step_of(name):
    return [*hungry(name, "[batch,8,256]"), "suite=train", "batch_size=32", "threads=2", "memory_limit=10MiB"]


def test_each_mix_can_be_pasted_and_has_its_peak(sweep, monkeypatch):
    monkeypatch.setattr(suggestions, "computes_in_bf16", lambda: False)
    (answer,) = bench_runner.fit("device=cpu", *step_of("Deep"), progress=False).to_dict("records")
    assert answer["fits"] == "no" and len(answer["would_fit"]) == 2
    for mix in answer["would_fit"]:
        (row,) = sweep(*step_of("Deep"), *mix["overrides"].split())
        assert row["peak_memory_bytes"] == pytest.approx(mix["predicted_bytes"], rel=0.05)


def test_an_oom_row_names_no_accumulation_for_statistics_that_are_written_by_hand(sweep):
    (row,) = sweep(*step_of("Contrasts"))
    assert row["status"] == "oom" and CHECKPOINTING in row["error"] and ACCUMULATE not in row["error"]
