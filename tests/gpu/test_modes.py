"""PyTorch's own modes, CUDA graphs and torchao."""

import pytest
import torch

from tests.gpu.overrides import ALONE, own
from tests.harness import column, convnet, exported, kept, needs, ordinary

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")]


@pytest.mark.parametrize(
    "mode", ["channels_last", "jit", "compile", "compile_reduce_overhead", "compile_max_autotune", "aot"]
)
def test_each_mode_is_verified_and_its_memory_is_seen(run, mode):
    model = convnet(width=64) if mode != "compile_max_autotune" else ordinary("OneLayer")
    (row,) = run(*model, "chunk_size=128", "batch_size=8", "suite=inference", f"optimize={mode}", *ALONE)
    assert (row["status"], row["verification"]) == ("ok", "passed"), row["error"]
    assert not row["cuda_graph_skips"]
    if mode != "compile_max_autotune":
        assert row["peak_memory_bytes"] > 8 * 64 * 128 * 128 * 4  # the convolution's output


def test_a_skipped_cuda_graph_is_not_called_one(run):
    (row,) = run(*own("StaysOnTheCpu"), "suite=inference", "optimize=compile_reduce_overhead", *ALONE)
    assert row["status"] == "unsupported" and "CUDA graph" in row["error"]


def test_the_pipeline_keeps_a_loss_that_a_cuda_graph_overwrites(run):
    model = [*own("ReturnsItsLoss", "[batch,64]"), "model.loss=model", "model.labels=[batch]", "batch_size=4"]
    settings = ["suite=pipeline", "data.workers=0", "optimize=default,compile_reduce_overhead", "timing.warmup=5"]
    eager, graphed = run(*model, *settings, *ALONE)
    assert graphed["verification"] == "passed", graphed["error"]
    assert graphed["loss"] == pytest.approx(eager["loss"], rel=0.01)


def test_state_and_random_numbers(run):
    settings = ["suite=inference", "batch_size=4", "optimize=jit", *ALONE]
    rows = [run(*ordinary(name), *settings)[0] for name in ("Cached", "Noisy", "Streams")]
    assert column(rows, "verification") == ["failed", "passed", "passed"]


def test_a_cuda_graph_takes_a_step_that_calls_a_module_twice(run):
    (row,) = run(
        *kept("Gan", "pictures", "gan_step"), "suite=train", "batch_size=8", "optimize=compile_reduce_overhead", *ALONE
    )
    assert row["verification"] == "passed", row["error"]


@needs("torchao")
def test_int8_is_not_claimed_for_too_few_rows(run):
    few, many = run(
        *exported("Outlier", "[batch,64]", size=0),
        "batch_size=16,32",
        "suite=inference",
        "precision=int8_dynamic",
        *ALONE,
    )
    assert few["status"] == "unsupported" and "more than 16 rows" in few["error"]
    assert many["layers_by_type"]["int8"], many["error"]
