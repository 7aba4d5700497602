from pathlib import Path

import pandas
import pytest

from tests.harness import QUICK, column, convnet, known

MIB = 2**20


def calls():
    return [line.split()[1:] for line in Path("calls").read_text().splitlines()]


def test_inference_is_eval_without_gradients_and_train_is_not(sweep):
    sweep(*known("Spies"), "threads=2")
    assert list(dict.fromkeys((call[0], call[1], call[-1]) for call in calls())) == [
        ("False", "False", "2"),
        ("True", "True", "2"),
    ]


def test_the_seed_gives_the_inputs(sweep):
    sweep(*known("Spies"), "suite=inference", "seed=1,2", "timing.processes=2")
    assert len({call[3] for call in calls()}) == 2


def test_a_step_is_never_read_as_shorter_than_it_is(sweep):
    inference, train = sweep(*known("Sleeps"))
    assert inference["time_min_s"] >= 0.02 and train["forward_s"] >= 0.02
    assert train["time_s"] >= train["forward_s"] + train["backward_s"] + train["optimizer_s"]
    assert inference["time_low_s"] is inference["time_high_s"] is None  # One process gives no interval.


def test_64_mib_reads_as_64_mib(sweep):
    assert column(sweep(*known("Allocates")), "peak_memory_bytes") == pytest.approx([64 * MIB] * 2, rel=0.0001)


@pytest.mark.parametrize(
    ("overrides", "held_mib", "least_peak_mib"),
    [
        ("suite.train.optimizer=none", 4, 8),  # weights; and gradients
        ("suite.train.momentum=0", 4, 8),
        ("suite.train.optimizer=sgd", 8, 12),
        ("suite.train.optimizer=adam", 12, 16),
        ("suite.train.optimizer=adamw", 12, 16),
        ("suite.train.momentum=0 precision=bf16", 2, 4),
        ("suite.train.momentum=0 precision=fp16", 6, 12),  # with fp32 masters, and their gradients
    ],
)
def test_training_memory_counts_weights_gradients_and_optimizer_state(sweep, overrides, held_mib, least_peak_mib):
    (row,) = sweep(*known("linear", "[batch,1024]"), "suite=train", *overrides.split())
    assert row["peak_memory_bytes"] - row["step_memory_bytes"] == pytest.approx(held_mib * MIB, rel=0.01)
    assert row["peak_memory_bytes"] >= least_peak_mib * MIB
    assert (row["optimizer_s"] is None) == overrides.endswith("none")


def test_each_benchmark_can_have_its_own_sizes(sweep):
    rows = sweep(*convnet(), "batch_size=2", "suite.train.batch_size=3", "suite.inference.chunk_size=4x6")
    assert column(rows, "input_shape") == [[2, 3, 4, 6], [3, 3, 8, 8]]
    assert column(rows, "batch_size") == [2, 3] and column(rows, "chunk_size") == ["4x6", "8"]


@pytest.mark.parametrize(
    ("precision", "weights", "computed"),
    [
        ("fp32", "float32", "float32"),
        ("fp32_strict", "float32", "float32"),
        ("amp_fp16", "float32", "float16"),
        ("amp_bf16", "float32", "bfloat16"),
        ("fp16", "float16", "float16"),
        ("bf16", "bfloat16", "bfloat16"),
    ],
)
def test_a_precision_reaches_the_model(sweep, precision, weights, computed):
    rows = sweep(*known("Spies"), f"precision={precision}")
    assert column(rows, "status") == ["ok", "ok"] and column(rows, "dtype") == [weights] * 2
    assert rows[0]["model_bytes"] == (4 if weights == "float32" else 2)
    assert rows[1]["skipped_steps"] == (0 if "fp16" in precision else None)
    assert f"torch.{computed}" in {call[2] for call in calls()}


def test_what_changes_nothing_is_unsupported(sweep):
    for override, reason in (("precision=tf32", "NVIDIA GPU"), ("optimize=channels_last", "no 4-D weights")):
        (row,) = sweep(*known("Scales"), "suite=inference", override)
        assert row["status"] == "unsupported" and reason in row["error"]


def test_a_static_loss_scale_that_always_overflows_is_no_training_step(sweep):
    fits, overflows = sweep(*convnet(), "suite=train", "precision=fp16", "suite.train.loss_scale=8,1e9")
    assert (fits["status"], fits["skipped_steps"], fits["loss_scale"]) == ("ok", 0, 8)
    assert (overflows["status"], overflows["skipped_steps"], overflows["loss_scale"]) == ("mismatch", 2, 1e9)


@pytest.mark.parametrize("from_call", [1, 3])
def test_nan_is_a_mismatch(sweep, from_call):
    rows = sweep(*known("Misbehaves", how="poison", from_call=from_call))
    assert column(rows, "status") == ["mismatch"] * 2 and all("NaN" in row["error"] for row in rows)


def test_channels_last_and_jit_train_and_infer(sweep):
    rows = sweep(*convnet(), "batch_size=2", "optimize=channels_last,jit", "precision=fp32,amp_bf16,fp16")
    assert column(rows, "status") == ["ok"] * 12, column(rows, "error")
    assert [row["compile_s"] is not None for row in rows] == [False] * 6 + [True] * 6


@pytest.mark.slow
def test_compile_records_its_time_and_graph_breaks(sweep):
    (row,) = sweep(*known("BreaksGraph"), "optimize=compile", "suite=train")
    assert (row["status"], row["graph_breaks"], row["recompiles"]) == ("ok", 1, 0), row["error"]
    assert row["compile_s"] > row["time_max_s"]


@pytest.mark.slow
def test_eager_code_is_never_labelled_compiled(start):
    command = [*QUICK, *known("Scales"), "optimize=compile", "suite=inference"]
    assert start(*command, env={"TORCH_COMPILE_DISABLE": "1"}).wait() == 0
    row = pandas.read_parquet("outputs/results.parquet").iloc[0]
    assert row.status == "unsupported" and "TORCH_COMPILE_DISABLE" in row.error
