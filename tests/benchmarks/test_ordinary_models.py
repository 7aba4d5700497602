"""Each step is the same step, does all of its work, and runs in the setting that the row names."""

import random
from pathlib import Path

import pytest
import torch

from bench_runner.core.errors import UsageError
from bench_runner.portable import switches
from bench_runner.timing.growth import keeps_slowing
from tests.harness import COMPARED, VERIFIED, column, config_of, experiment, ordinary, tricky, write
from tests.in_process import built


@pytest.mark.parametrize("how", ["scale", "data", "shape", "weight"])
def test_each_step_sees_the_same_input(sweep, how):
    rows = sweep(*ordinary("ChangesItsInput", how=how), "timing.iterations=20")
    assert column(rows, "status") == ["ok", "ok"], column(rows, "error")
    sums = Path("sums").read_text().splitlines()
    assert len(sums) > 40 and len(set(sums)) == 1


def test_a_model_that_changes_its_input_is_verified_and_one_that_does_not_keeps_no_copy(sweep):
    rows = sweep(*ordinary("ChangesItsInput", how="scale"), "optimize=jit", base=VERIFIED)
    assert column(rows, "verification") == ["passed"] * 2, column(rows, "error")
    plain = built("inference", *ordinary("OneLayer"))
    plain.sample(1)
    assert not plain.guard.is_needed


def test_growing_memory_gets_a_warning_and_no_speed_up_on_either_side(sweep):
    (growing,) = sweep(*ordinary("KeepsHistory"), "suite=inference", "precision=bf16", base=COMPARED)
    (against,) = sweep(*ordinary("KeepsHistory"), "suite=inference", "optimize=jit", base=COMPARED)
    assert (growing["keeps_growing"], growing["memory_growth_bytes"], growing["speedup"]) == (True, 2 * 16, None)
    assert "Memory keeps growing" in growing["warnings"]
    assert against["speedup"] is None and "baseline's time or memory keeps growing" in against["warnings"]


def test_a_full_window_or_a_list_of_numbers_is_no_growth(sweep):
    rows = sweep(*ordinary("Cached", window=3), "suite=inference")
    rows += sweep(*ordinary("KeepsHistory", only_a_number=True), "suite=inference")
    assert column(rows, "memory_growth_bytes") == [0, 0]


@pytest.mark.quick
def test_growing_time_is_told_from_noise_and_from_a_machine_that_changes_speed():
    chance = random.Random(0)

    def process(time_of):
        return [time_of(step) * chance.lognormvariate(0, 0.1) for step in range(80)]

    def switches_once():
        at, factor = chance.randrange(240), chance.choice([0.5, 2])
        return process(lambda step: factor if step > at else 1)

    assert keeps_slowing([process(lambda step: 100 + step) for _ in range(3)])
    assert keeps_slowing([process(lambda step: 1 + step)])
    for count in (1, 3):
        assert not any(keeps_slowing([switches_once() for _ in range(count)]) for _ in range(100))


def test_every_output_is_trained_and_weights_that_are_left_out_are_counted(sweep):
    both, first = sweep(*ordinary("TwoHeads"), "suite=train", "model.output=null,small")
    large = 17 * 2**16
    assert column([both, first], "parameters_without_gradient") == [0, large]
    assert "no gradient, such as large.weight" in first["warnings"]
    assert both["peak_memory_bytes"] > first["peak_memory_bytes"] + 4 * large


@pytest.mark.slow
def test_a_precision_or_mode_that_did_nothing_is_unsupported(sweep):
    rows = sweep(*ordinary("scripted"), "precision=amp_bf16", "optimize=default,jit")
    assert column(rows, "status") == ["ok", "ok", "unsupported", "unsupported"]
    assert "Nothing was computed in bf16" in rows[2]["error"] and "TorchScript already" in rows[3]["error"]
    settings = ["suite=inference", "precision=amp_bf16,fp16", "optimize=default,jit,compile"]
    assert set(column(sweep(*ordinary("StaysInFp32"), *settings), "status")) == {"unsupported"}


FAILS_IN_A_TRACE = """
import torch
class Gate(torch.autograd.Function):
    is_in_forward, replays = False, 0
    @staticmethod
    def forward(context, x, failing):
        Gate.replays += not Gate.is_in_forward
        if Gate.replays == failing:
            raise RuntimeError("a later pass broke the graph")
        return x.clone()
    @staticmethod
    def backward(context, gradient):
        return gradient, None
class Net(torch.nn.Linear):
    def __init__(self, failing):
        super().__init__(16, 16)
        self.failing = failing
    def forward(self, x):
        Gate.is_in_forward = True
        y = Gate.apply(super().forward(x), self.failing)
        Gate.is_in_forward = False
        return y
"""


def test_a_fault_of_torchscripts_later_passes_is_the_modes(sweep):
    """TorchScript optimises a graph in its first three calls. A fault after those is not the mode's."""
    model = [*ordinary("OneLayer", failing="3,5"), f"model.target={write('net.py', FAILS_IN_A_TRACE)}:Net"]
    rows = sweep(*model, "suite=train", "optimize=jit")
    assert column(rows, "status") == ["unsupported", "error"], column(rows, "error")
    assert all("a later pass broke the graph" in row["error"] for row in rows)


def test_torchscripts_own_fault_with_random_numbers_under_autocast_is_the_modes(sweep):
    """Only some releases of torch have it, so the same steps in this process say what the row must be."""
    model = """
import torch
class Net(torch.nn.Linear):
    def forward(self, x):
        return torch.nn.functional.dropout(super().forward(x), 0.1) + torch.randn_like(x)
def build():
    return Net(16, 16)
"""
    target = f"model.target={write('net.py', model)}:build"
    overrides = [*ordinary("OneLayer"), target, "precision=amp_bf16", "optimize=jit"]
    expected = "ok"
    with switches.no_jit_autocast(), torch.enable_grad():
        train = built("train", *overrides)
        try:
            train.sample(5)
        except RuntimeError:
            expected = "unsupported"
    (row,) = sweep(*overrides, "suite=train")
    assert row["status"] == expected, row["error"]


SCRIPT = """
import argparse, torch
parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, {flag})
width = parser.parse_args().width
{effect}
class Net(torch.nn.Linear):
    def forward(self, x):
        {while_running}
        assert {holds}
        return super().forward(x)
def build():
    return Net(16, width)
"""


def script(flag="default=4", effect="", while_running="", holds="True"):
    return [*ordinary("OneLayer"), f"model.target={write('train.py', SCRIPT.format(**locals()))}:build"]


def test_a_script_sees_no_flags_of_ours(sweep):
    (row,) = sweep(*script(), "suite=inference")
    assert row["output_shape"] == [1, 4], row["error"]
    (row,) = sweep(*script(flag="required=True"), "suite=inference")
    assert "needs flags and gets none" in row["error"]


@pytest.mark.parametrize(
    ("effect", "holds", "named"),
    [
        ("torch.set_num_threads(2)", "torch.get_num_threads() == 1", "the number of threads to 2"),
        ("torch.set_float32_matmul_precision('medium')", "torch.get_float32_matmul_precision() == 'highest'", "bf16"),
        (
            "torch.backends.fp32_precision = 'tf32'",
            "not torch.backends.cuda.matmul.allow_tf32 and torch.backends.mkldnn.conv.fp32_precision == 'none'",
            "mkldnn.conv to tf32",
        ),
        ("torch.set_default_dtype(torch.float64)", "x.dtype == torch.float32", "default type to torch.float64"),
        ("torch.use_deterministic_algorithms(True)", "torch.are_deterministic_algorithms_enabled()", None),
    ],
)
def test_global_settings_are_honoured_or_named(sweep, effect, holds, named):
    (row,) = sweep(*script(effect=effect, holds=holds), "suite=inference")
    assert row["status"] == "ok", row["error"]
    assert named in row["warnings"] if named else "code sets" not in (row["warnings"] or "")


def test_a_setting_that_the_model_changes_while_it_runs_is_named(sweep):
    (row,) = sweep(*script(while_running="torch.set_num_threads(2)"), "suite=inference")
    assert "While it runs, the model sets the number of threads to 2" in row["warnings"]


def padded(mask="", lengths="high:4"):
    shapes = (
        f"[{{shape:[batch,chunk,16]}},{{shape:[batch,chunk],dtype:bool{mask}}},{{shape:[batch],dtype:int64,{lengths}}}]"
    )
    return [*ordinary("Padded", shapes), "chunk_size=5", "batch_size=64", "suite=inference"]


def test_inputs_with_a_meaning(sweep):
    (zero_lengths,), (all_padding,) = sweep(*padded()), sweep(*padded(lengths="fill:chunk"))
    assert "input 3 is drawn from 0 to 3" in zero_lengths["error"] and "low or fill" in zero_lengths["error"]
    assert all_padding["status"] == "mismatch" and "input 2 is true everywhere" in all_padding["error"]
    assert column(sweep(*padded(",fill:false", "low:1,high:6")), "status") == ["ok"]
    _, mask, lengths = built("inference", *padded(",fill:false", "low:2,high:4")).inputs
    assert not mask.any() and set(lengths.tolist()) == {2, 3}
    assert torch.equal(built("inference", *padded(lengths="fill:chunk")).inputs[2], torch.full((64,), 5))


@pytest.mark.parametrize(
    ("lengths", "cause"),
    [("low:4,high:4", "high above it"), ("fill:1,high:4", "not both"), ("fill:0.5", "whole"), ("fill:all", "number")],
)
@pytest.mark.quick
def test_values_that_cannot_be_drawn_are_refused(lengths, cause):
    with pytest.raises(UsageError, match=cause):
        config_of(*padded(lengths=lengths))


@pytest.mark.quick
def test_low_and_fill_enter_the_signature_only_when_they_are_given():
    assert set(experiment(*padded()).plain["model"]["input"][2]) == {"shape", "dtype", "high", "name"}
    assert experiment(*padded(lengths="low:1,high:4")).signature != experiment(*padded()).signature


def test_a_batch_that_is_too_small_is_not_blamed_on_the_chunk(sweep):
    rows = sweep(*ordinary("normalised"), "suite=train")
    rows += sweep(*ordinary("pooled_and_normalised", "[batch,3,chunk,chunk]"), "suite=train", "chunk_size=8")
    for row in rows:
        assert "It runs with batch_size=2." in row["error"] and "chunk" not in row["error"]


@pytest.mark.parametrize("task", ["separation", "generic"])
def test_trimming_is_named(sweep, task):
    model = [*ordinary("strided", "[batch,2,chunk]"), f"model.task={task}"]
    trimmed, whole = sweep(*model, "suite=train", "chunk_size=1001,1000")
    assert "returns a length of 1,000 for the 1,001" in trimmed["warnings"]
    assert "returns a length" not in (whole["warnings"] or "")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_fault_of_the_machine_is_no_verdict_on_the_setting(sweep):
    (full,) = sweep(*ordinary("FillsTheDisk"), "suite=inference", "optimize=jit")
    assert (full["status"], full["cause"]) == ("error", "machine") and "TMPDIR" in full["error"]
    (files,) = sweep(*ordinary("Complains", message="'Too many open files'"), "suite=inference", "optimize=jit")
    assert (files["status"], files["cause"]) == ("error", "machine") and "ulimit -n" in files["error"]


@pytest.mark.parametrize(
    ("message", "from_batch", "status"),
    [
        ("NVML_SUCCESS == r INTERNAL ASSERT FAILED at CUDACachingAllocator.cpp:995", 1, "oom"),
        ("NCCL error: unhandled cuda error. Cuda failure 2 'out of memory'", 1, "oom"),
        ("cuFFT error: CUFFT_INTERNAL_ERROR", 4, "oom"),
        ("FIND was unable to find an engine to execute this computation", 4, "oom"),
        ("cuFFT error: CUFFT_INTERNAL_ERROR", 1, "error"),
    ],
)
def test_cudas_other_ways_to_run_out_of_memory(sweep, message, from_batch, status):
    model = ordinary("Complains", message=f'"{message}"', from_batch=from_batch)
    assert column(sweep(*model, "suite=inference", "batch_size=4"), "status") == [status]


@pytest.mark.quick
def test_the_pipeline_keeps_each_steps_loss_though_the_model_reuses_its_memory():
    pipeline = built(
        "pipeline", *ordinary("ReusesItsLoss"), "model.loss=model", "model.labels=[batch]", "data.workers=0"
    )
    with torch.enable_grad():
        pipeline.sample(3)
    assert pipeline.recent_loss() == 2


def test_two_that_crowd_the_device_are_not_paired(sweep):
    (row,) = sweep(*ordinary("Crowds"), "suite=inference", "optimize=jit", base=COMPARED)
    assert row["paired"] is False and "so little memory" in row["warnings"]


def test_weights_from_a_mapped_file_count_once(sweep):
    rows = sweep(*ordinary("mapped", "[batch,256,3,3]"), "suite=inference", "optimize=default,channels_last")
    kept = [row["peak_memory_bytes"] - row["step_memory_bytes"] for row in rows]
    assert kept == pytest.approx([256 * 256 * 9 * 4] * 2, rel=0.05)


@pytest.mark.parametrize(
    ("model", "batch_size"),
    [
        (tricky("flattens_four", example="four_items"), 4),
        (tricky("UnusedLazyLayer", "[batch,3,8,8]"), 1),
        (tricky("in_float64", "[batch,8]"), 1),
    ],
    ids=["its own batch", "a lazy layer", "float64"],
)
def test_it_is_measured_as_it_is(sweep, model, batch_size):
    rows = sweep(*model)
    assert [(row["status"], row["batch_size"]) for row in rows] == [("ok", batch_size)] * 2, column(rows, "error")
