from pathlib import Path

import pytest

from tests.harness import QUICK, convnet, hungry, needs

MIB = 2**20


def test_the_parts_are_exact_in_inference(sweep):
    (row,) = sweep(*hungry("two_layers"), "suite=inference", "batch_size=1024")
    assert row["memory_parts"] == {"weights": 2 * MIB, "inputs": MIB, "activations": 8 * MIB}
    assert row["activations_by_module"] == {"0 (Linear)": 4 * MIB, "1 (Tanh)": 4 * MIB}
    assert (row["peak_memory_bytes"], row["peak_at"]) == (11 * MIB, "tanh in 1 (Tanh)")


def test_the_parts_are_exact_in_training(sweep):
    (row,) = sweep(*hungry("two_layers"), "suite=train", "batch_size=1024", "suite.train.optimizer=adam")
    # In tanh's backward pass: its output, the gradients into and out of it, and the last layer's weight gradient.
    in_mib = {part: size // MIB for part, size in row["memory_parts"].items() if size >= 64}
    assert in_mib == {"weights": 2, "gradients": 1, "optimizer": 4, "inputs": 1, "activations": 12}
    assert all(size % MIB < 64 for size in row["memory_parts"].values())  # such as Adam's count of steps
    assert row["activations_by_module"]["1 (Tanh)"] == 4 * MIB
    assert row["peak_at"] == "tanh_backward in the backward pass"


@pytest.mark.parametrize(
    "overrides",
    [
        [*convnet(), "suite=train", "precision=fp16"],
        [*convnet(), "suite=inference", "optimize=jit"],
        [*convnet(), "suite=pipeline", "data.workers=1"],
        [*hungry("Deep", "[batch,8,64]", depth=20), "suite=train", "suite.train.accumulate=2"],
        pytest.param(
            [*convnet(), "suite=inference", "optimize=onnxruntime"],
            marks=[needs("onnxruntime", "onnxscript"), pytest.mark.slow],
        ),
    ],
    ids=["masters", "jit", "pipeline", "many modules", "runtime"],
)
def test_the_parts_sum_to_the_peak(sweep, overrides):
    (row,) = sweep(*overrides, "batch_size=4")
    parts = row["memory_parts"]
    modules = row["activations_by_module"] or {}
    assert sum(parts.values()) == row["peak_memory_bytes"] and min(parts.values()) > 0
    assert sum(modules.values()) == parts.get("activations", 0) and len(modules) <= 15
    assert "runtime" in parts or 0.8 < parts["weights"] / row["model_bytes"] <= 1
    assert bool(row["loader_memory_bytes"]) == (row["benchmark"] == "pipeline")
    assert row["host_memory_bytes"] == row["resident_memory_bytes"] + (row["loader_memory_bytes"] or 0)


def test_the_terminal_and_the_report_show_it(cli):
    for words in ([*QUICK, *hungry("two_layers"), "suite=inference", "batch_size=1024"], ["show"]):
        out = " ".join(cli(*words).out.split())
        assert "2.00 MiB 1.00 MiB 8.00 MiB" in out and "at tanh in 1 (Tanh). Activations: 0 (Linear) 4.00 MiB" in out
    cli("report")
    page = Path("report.html").read_text("utf-8")
    assert "Where the memory goes" in page and "activations at the peak (MiB)" in page
