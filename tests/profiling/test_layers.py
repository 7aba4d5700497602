"""Layers with known work, watched in this process."""

import copy
import json
import sys
import threading
import time
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from bench_runner.portable.outermost import ModuleCall
from bench_runner.profiling.inside.watcher import Watcher
from bench_runner.profiling.layers import limit, sampling, tracing
from bench_runner.profiling.layers.ceilings import DeviceRates
from bench_runner.profiling.layers.compiled import may_compile
from bench_runner.profiling.layers.costs import OUTSIDE
from bench_runner.profiling.layers.observer import LayerObserver
from bench_runner.profiling.layers.roofline import LayerReport, describe_layers
from bench_runner.profiling.profile import Bound, Phase
from bench_runner.profiling.summary import in_order, summarize
from bench_runner.profiling.watched import WatchedProcess
from tests.profiling.watching import Context

pytestmark = pytest.mark.quick

# The ridge lies at 5 FLOPs a byte, and no kernel is too slow for this memory.
RATES = DeviceRates(
    flops_per_s=dict.fromkeys(("float32", "bfloat16", "int8"), 5e12),
    bytes_per_s=1e12,
    cache_bytes_per_s=2e12,
    new_bytes_per_s=1e6,
)


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    """What other tests have compiled in this process would count as the script's."""
    monkeypatch.setattr(sampling, "_FREE_COST_S", 60)  # also on a slow machine
    if "torch._dynamo" in sys.modules:
        if may_compile():
            torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()


@dataclass
class Watched:
    report: LayerReport
    phases_s: dict
    observed: dict

    def __getitem__(self, name):
        (layer,) = [layer for layer in self.report.layers if layer.name == name and layer.module != OUTSIDE]
        return layer


def watch(script):
    watcher = Watcher(Context(), {"layers": LayerObserver()})
    try:
        with torch.enable_grad():
            script()
        result = json.loads(json.dumps(watcher.finish()))
    finally:
        watcher.detach()
    profile = summarize("script", True, in_order([WatchedProcess.model_validate(result)]))
    observed = result["observed"]["layers"]
    assert "failed" not in (observed["obstacle"] or "")
    report = describe_layers([observed], profile.modules, profile.step_phases_s, lambda *_: {"cpu": RATES})
    return Watched(report, profile.step_phases_s, observed)


def infer(model, *inputs, steps=4, mode=torch.no_grad):
    def script():
        with mode():
            for _ in range(steps):
                model(*inputs)

    return watch(script)


def train(model, *inputs, steps=4):
    def script():
        for _ in range(steps):
            output = model(*inputs)
            first = output[0] if isinstance(output, tuple) else output
            first.sum().backward()
            model.zero_grad()

    return watch(script)


class Lambda(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *inputs):
        return self.function(*inputs, *self.children())


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(0.03)
        return gradient


def ones(*shape):
    return torch.ones(shape)


@pytest.mark.parametrize(
    ("layer", "inputs", "flops", "elements"),
    [
        (nn.Linear(16, 8), [ones(2, 3, 16)], 2 * 6 * 16 * 8, 96 + 128 + 8 + 48),
        (nn.Conv2d(4, 6, 3, 2, 1, groups=2), [ones(2, 4, 8, 8)], 2 * (2 * 6 * 16) * 18, 512 + 108 + 6 + 192),
        (nn.Conv1d(2, 3, 3, dilation=2), [ones(1, 2, 10)], 2 * (3 * 6) * 6, 20 + 18 + 3 + 18),
        (nn.ConvTranspose1d(4, 6, 3, 2), [ones(1, 4, 9)], 2 * 9 * 72, 36 + 72 + 6 + 6 * 19),
        (
            Lambda(functional.scaled_dot_product_attention),
            [ones(1, 2, 5, 4), ones(1, 2, 7, 4), ones(1, 2, 7, 4)],
            2 * 2 * (2 * 5 * 7 * 4),
            40 + 56 + 56 + 40,
        ),
        (Lambda(torch.fft.rfft), [ones(3, 8)], 2.5 * 24 * 3, 24 + 2 * 15),
        (nn.Embedding(1000, 8), [torch.zeros(5, dtype=torch.int64)], 0, 2 * 5 + 2 * 40),
        (Lambda(lambda x, index: x[index]), [ones(1000, 8), torch.arange(5)], 0, 2 * 40),
        (Lambda(torch.add), [ones(6, 1), ones(1, 7)], 42, 6 + 7 + 42),
        (Lambda(lambda x: x.view(3, 3).t()), [ones(9)], 0, 0),
        (nn.ReLU(inplace=True), [ones(50)], 50, 100),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else "",
)
def test_flops_and_bytes(layer, inputs, flops, elements):
    found = infer(layer, *inputs, mode=torch.inference_mode)[""]
    assert (found.flops, found.bytes, found.calls) == (flops, 4 * elements, 1)


@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3)])
def test_recurrent_layers(kind, gates):
    products = 2 * 15 * gates * 256 * (128 + 256)
    assert infer(kind(128, 256), ones(5, 3, 128))[""].flops == pytest.approx(products, rel=0.01)
    trained = train(kind(128, 256), ones(5, 3, 128).requires_grad_())[""]
    assert trained.flops == pytest.approx(3 * products, rel=0.1)


def test_a_transformer_layer_stays_on_its_fused_path_and_is_counted():
    model = nn.Sequential(nn.TransformerEncoderLayer(256, 2, 512, batch_first=True)).eval()
    watched = infer(model, ones(3, 5, 256))
    assert {layer.name for layer in watched.report.layers} <= {"", "0"}
    assert watched["0"].flops == pytest.approx(2 * 15 * (4 * 256**2 + 2 * 256 * 512 + 2 * 5 * 256), rel=0.01)


def test_quantized_layers_compute_in_int8():
    model = nn.Sequential(nn.Linear(64, 32), nn.LSTM(32, 16, num_layers=2))
    watched = infer(torch.ao.quantization.quantize_dynamic(model), ones(5, 3, 64))
    assert (watched["0"].flops, watched["0"].bytes) == (2 * 15 * 64 * 32, 4 * 15 * (64 + 32) + 64 * 32)
    assert watched["1"].flops == 2 * 15 * 4 * 16 * ((32 + 16) + (16 + 16))
    assert [ceilings.dtype for ceilings in watched.report.ceilings] == ["int8"]


def test_autocast_chooses_the_ceiling_and_counts_a_product_once():
    watched = infer(Lambda(torch.mm), ones(8, 16), ones(16, 4), mode=lambda: torch.autocast("cpu"))
    assert (watched[""].dtype, watched[""].flops) == ("bfloat16", 2 * 8 * 16 * 4)


def test_what_bounds_each_layer(monkeypatch):
    # RATES lie far above any real core's, so that no share is capped.
    monkeypatch.setattr("bench_runner.profiling.layers.roofline._NOWHERE_NEAR", 0)

    def tiny_operators(x):
        small = torch.ones(4)
        for _ in range(50):
            small = small * small
        return x

    large = ones(4_000_000)
    model = nn.Sequential(
        nn.Linear(512, 512),
        Lambda(lambda x: large.neg_()),
        Lambda(tiny_operators),
        Lambda(lambda x: time.sleep(0.01)),
    )
    watched = infer(model, ones(512, 512), steps=8)
    assert [watched[name].bound for name in "0123"] == [Bound.ARITHMETIC, Bound.MEMORY, Bound.PYTHON, Bound.PYTHON]
    assert watched["2"].operators == 51
    product = watched["0"]
    assert product.compute_share == pytest.approx(2 * 512**3 / product.forward_s / 5e12)
    assert watched["1"].bandwidth_share == pytest.approx(32e6 / watched["1"].forward_s / 1e12)
    assert watched.report.utilisation == pytest.approx(2 * 512**3 / watched.phases_s[Phase.FORWARD] / 5e12, rel=0.02)


def test_an_unknown_operator_gives_no_figures_and_no_bound():
    watched = infer(Lambda(torch.linalg.eigvalsh), torch.rand(300, 300))
    layer = watched[""]
    assert (layer.flops, layer.compute_share, layer.bound, watched.report.utilisation) == (None, None, None, None)
    assert "eigh" in layer.note


def test_backward_work_goes_to_the_layer_that_made_the_node():
    def forward(x, first, slow, shared, again):
        hidden = slow(first(x).relu_())
        return again(shared(hidden)) @ hidden.t()

    shared = nn.Linear(16, 16, bias=False)
    model = Lambda(forward, first=nn.Linear(8, 16, bias=False), slow=Lambda(SlowBackward.apply), shared=shared)
    model.function = lambda x, *layers: forward(x, *layers, shared)
    watched = train(model, ones(4, 8))
    assert watched["first"].flops == 2 * (2 * 4 * 8 * 16)  # Its input needs no gradient.
    assert watched["shared"].calls == 2
    assert watched["shared"].flops == pytest.approx(2 * 3 * (2 * 4 * 16 * 16), abs=2 * 256)  # and sums of gradients
    assert watched[""].flops == pytest.approx(3 * (2 * 4 * 16 * 4), abs=4 * 64)
    layers = watched.report.layers
    assert max(layers, key=lambda layer: layer.backward_s).name == "slow"
    assert sum(layer.forward_s for layer in layers) == pytest.approx(watched.phases_s[Phase.FORWARD])
    assert sum(layer.backward_s for layer in layers) == pytest.approx(watched.phases_s[Phase.BACKWARD])


def test_the_backward_pass_of_a_functional_loss_is_no_layers():
    model = nn.Linear(4, 4)

    def script():
        for _ in range(4):
            SlowBackward.apply(model(ones(4))).sum().backward()

    assert max(watch(script).report.layers, key=lambda layer: layer.backward_s).module == OUTSIDE


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_checkpointing_runs_the_forward_pass_twice(use_reentrant):
    block = nn.Sequential(nn.Linear(8, 16, bias=False), nn.Tanh(), nn.Linear(16, 4, bias=False))
    model = Lambda(lambda x, block: checkpoint(block, x, use_reentrant=use_reentrant), block=block)
    first = train(model, ones(4, 8).requires_grad_())["block.0"]
    assert first.calls == 1
    assert first.flops == pytest.approx(4 * (2 * 4 * 8 * 16), abs=32)


def test_watching_changes_no_result():
    original = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.BatchNorm1d(8))
    calling = (nn.Module.__call__, nn.Module._call_impl, torch.autograd._engine_run_backward)
    outcomes = []

    def script():
        model = copy.deepcopy(original)
        torch.manual_seed(0)
        for _ in range(5):
            model(torch.randn(4, 8)).square().sum().backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        outcomes.append([*gradients, *model.buffers(), torch.rand(1)])

    with torch.enable_grad():
        script()
    assert len(watch(script).observed["inspected"]) >= 2
    assert all(torch.equal(plain, watched) for plain, watched in zip(*outcomes, strict=True))
    assert calling == (nn.Module.__call__, nn.Module._call_impl, torch.autograd._engine_run_backward)
    assert not torch.autograd._profiler_enabled()


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_short_scripts_have_layers(steps):
    watched = infer(nn.Linear(16, 8), ones(16), steps=steps)
    assert watched[""].flops == 2 * 16 * 8
    assert bool(watched.report.notes) == (steps == 2)  # that only the first of them was inspected


def test_a_model_that_starts_late_is_inspected():
    early = nn.Linear(4, 4)
    late = nn.Sequential(nn.Linear(4, 4))

    def script():
        for model in [early] * 20 + [late] * 3:
            model(ones(4))

    assert watch(script)["0"].flops > 0


def test_a_model_in_a_worker_thread():
    model = nn.Linear(16, 8)

    def script():
        for _ in range(4):
            thread = threading.Thread(target=model, args=(ones(16),))
            thread.start()
            thread.join()

    assert watch(script)[""].flops == 2 * 16 * 8


@pytest.mark.parametrize("first_profiled_step", [0, 3])
def test_the_scripts_own_profiler_comes_first(first_profiled_step):
    """Step 2 is inspected, and still is when the script starts its profiler for step 3."""
    model = nn.Linear(16, 8)
    counts = []

    def script():
        for _ in range(first_profiled_step):
            model(ones(16))
        with torch.autograd.profiler.profile() as profile:
            for _ in range(4):
                model(ones(16))
        counts.append(sum(event.name == "aten::linear" for event in profile.function_events))

    report = watch(script).report
    assert counts == [4]
    assert bool(report.layers) == (first_profiled_step > 0)
    assert report.notes


def test_a_torchscript_module_is_one_layer_with_figures():
    model = torch.jit.script(nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 4)))
    (layer,) = infer(model, ones(2, 16), steps=8).report.layers
    assert (layer.kind, layer.flops) == ("Sequential", 2 * 2 * (16 * 8 + 8 * 4))


@pytest.mark.parametrize("how", ["wrapped", "in_place", "function"])
def test_compiled_code_is_one_layer_and_is_not_compiled_again(how):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def script():
        block = Lambda(lambda x, linear: linear(x).relu(), linear=nn.Linear(8, 8))
        model = nn.Sequential(nn.Linear(4, 8), block)
        if how == "wrapped":
            model[1] = torch.compile(block, backend=backend)
        elif how == "in_place":
            block.compile(backend=backend)
        else:
            model[1] = Lambda(torch.compile(lambda x, block: block(x), backend=backend), block=block)
        for _ in range(8):
            model(ones(2, 4)).sum().backward()

    watched = watch(script)
    assert len(graphs) == 1
    compiled = watched["" if how == "function" else "1"]
    assert (compiled.flops, compiled.bound) == (None, None) and compiled.backward_s > 0 and compiled.note
    if how != "function":
        assert watched["0"].flops > 0


def test_a_long_python_bound_step_is_cut_short_and_still_timed(monkeypatch):
    monkeypatch.setattr(limit, "_BUSY_SAMPLES", 1)
    monkeypatch.setattr(limit, "_PERIOD_S", 0.002)

    def loop_until_cut(x):
        deadline_s = time.monotonic() + 20
        while recording[-1] and time.monotonic() < deadline_s:
            x = (x * x).abs().neg()
        return x

    recording = [True]
    set_recording = tracing.set_recording
    monkeypatch.setattr(tracing, "set_recording", lambda is_on: (recording.append(is_on), set_recording(is_on)))
    watched = infer(nn.Sequential(Lambda(loop_until_cut), nn.Linear(4, 4)), ones(4), steps=1)
    assert watched["0"].bound is Bound.PYTHON
    assert watched["1"].flops is None and watched["1"].forward_s > 0


def test_a_script_that_is_stopped_in_its_first_call_has_layers():
    observer = LayerObserver()
    results = []
    stopper = threading.Thread(target=lambda: results.append(observer.result()))

    def until_stopped(x):
        stopper.start()
        while stopper.is_alive():
            time.sleep(0.001)

    model = nn.Sequential(nn.Linear(16, 8), Lambda(until_stopped))
    call = ModuleCall(model, "forward", (), {}, lambda: model(ones(16)))
    observer.begin_inspection()
    observer.inspect_call(call, "Net", call.proceed)
    (step,) = results[0]["inspected"]
    assert sum(cost["flops"] for cost in step["costs"]) == 2 * 16 * 8
    assert not torch.autograd._profiler_enabled()
