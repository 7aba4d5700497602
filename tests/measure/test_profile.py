import io
import json
from pathlib import Path

import pytest
import torch

from bench_runner.devices.device import open_device
from bench_runner.measure.flops import count_flops
from bench_runner.measure.profiling import profile_steps
from bench_runner.report.exports import WRITERS
from bench_runner.store.rows import sweep_rows
from tests.harness import QUICK, convnet, delayed, experiment, known, steps


@pytest.mark.slow
def test_resnet18_has_its_known_flops_a_trace_and_its_leaders(cli, store):
    out = cli(*QUICK, "model=resnet18", "batch_size=2", "profile=true").out
    inference, train = sweep_rows(store, store.latest_sweep())
    assert inference["flops"] / 2 / 2 == pytest.approx(1.81e9, rel=0.005) and inference["flops_partial"] is False
    assert inference["flops_per_s"] == pytest.approx(inference["flops"] / inference["time_s"])
    first_layer = 2 * 2 * 112 * 112 * 64 * 3 * 7 * 7  # whose input needs no gradient
    assert train["flops"] == 3 * inference["flops"] - first_layer

    slowest = inference["top_operators"][0]
    assert "conv" in slowest["name"] and slowest["allocated_bytes"] > 2 * 64 * 112 * 112 * 4
    stem = next(module for module in inference["top_modules"] if module["name"] == "bn1 (BatchNorm2d)")
    assert stem["calls"] == 1 and stem["allocated_bytes"] == pytest.approx(2 * 64 * 112 * 112 * 4, rel=0.01)
    events = json.loads(Path(train["trace"]).read_text())["traceEvents"]
    assert {"aten::convolution_backward", "module: fc (Linear)"} <= {event.get("name") for event in events}
    assert "7.26 GFLOP a step" in out and experiment("profile=true").signature == experiment().signature


def test_a_modules_time_is_its_own(sweep):
    """The profiler's clock cannot be faked, so the upper bound is in tests/bench/accuracy."""
    (row,) = sweep(*known("Sleeps", seconds=0.02), "suite=inference", "profile=true")
    (module,) = row["top_modules"]
    assert (module["name"], module["calls"]) == ("Sleeps", 1) and module["time_s"] >= 0.02


@pytest.mark.quick
def test_compiled_graphs_have_one_name_whatever_their_hash():
    def take(steps):
        for graph in ("fco6qu", "f3zwk2"):
            with torch.profiler.record_function(f"## Call CompiledFxGraph {graph} ##"):
                pass

    operators = profile_steps(take, 1, None, open_device("cpu"), None)["operator"]
    assert {name: cost["calls"] for name, cost in operators.items()} == {"CompiledFxGraph": 2}


def test_attention_rnns_and_ffts_are_counted(sweep):
    (row,) = sweep("model=waveunet", "model.width=4", "chunk_size=4096", "suite=inference")
    assert row["flops"] > 0 and not row["flops_partial"]
    lstm, x = torch.nn.LSTM(8, 16), torch.ones(5, 3, 8)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 32, batch_first=True).eval()
    with torch.no_grad():
        assert count_flops(lambda: lstm(x))["flops"] == 2 * 15 * 4 * 16 * (8 + 16)
        assert count_flops(lambda: layer(x))["flops"] == 2 * 15 * (4 * 8 * 8 + 2 * 8 * 32 + 2 * 3 * 8)
    with torch.enable_grad():
        assert count_flops(lambda: lstm(x)[0].sum().backward())["flops"] == 3 * 2 * 15 * 4 * 16 * (8 + 16)
    assert count_flops(lambda: torch.fft.irfft(torch.fft.rfft(torch.ones(3, 8))))["flops"] == 2 * 2.5 * 24 * 3


@pytest.mark.quick
def test_a_partial_count_is_marked_in_csv_and_json():
    counted = count_flops(lambda: torch.linalg.inv(torch.eye(4) @ torch.eye(4)))
    assert (counted["flops"], counted["flops_partial"]) == (128, True)
    for form in ("csv", "json"):
        WRITERS[form]([counted], text := io.StringIO(), ["flops"])
        assert "flops_partial" in text.getvalue()


@pytest.mark.quick
def test_the_gradients_of_a_grouped_convolution():
    layer, x = torch.nn.Conv2d(8, 8, 3, groups=8, padding=1), torch.ones(1, 8, 4, 4, requires_grad=True)
    with torch.enable_grad():
        assert count_flops(lambda: layer(x).sum().backward())["flops"] == 3 * 2 * (8 * 4 * 4) * 9


def test_other_modes_ranks_and_the_pipeline_are_profiled(sweep):
    eager, traced = sweep(*convnet(), "suite=inference", "optimize=default,jit", "profile=true")
    assert traced["flops"] == eager["flops"] and traced["top_operators"] and traced["top_modules"] is None
    single, two = sweep(*convnet(), "suite=train", "batch_size=4", "world_size=1,2", "profile=true")
    assert two["flops"] == single["flops"] and Path(two["trace"]).exists()
    (row,) = sweep(*steps(), *delayed(), "suite=pipeline", "profile=true")
    assert row["top_operators"] and row["flops"] == 0 and row["warnings"] is None


def test_a_profile_that_fails_costs_no_figures(sweep):
    (row,) = sweep(*known("Misbehaves", how="own_error", from_call=4), "suite=inference", "profile=true")
    assert (row["status"], row["trace"]) == ("ok", None) and "The profile failed" in row["warnings"]
