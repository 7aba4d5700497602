"""A graph with dynamic axes gives the model's results wherever its range says that it does."""

import math
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional

from bench_runner.backends.aot.mode import AotMode
from bench_runner.backends.artifact_cache import ArtifactCache
from bench_runner.backends.compile.mode import CompileMode
from bench_runner.backends.compile.regional import RegionalMode
from bench_runner.backends.context import Context
from bench_runner.backends.graph.ranges import narrowed
from bench_runner.backends.workload import Call, Workload
from bench_runner.devices.cpu import Cpu
from bench_runner.portable import any_size, compiling, shapes
from bench_runner.portable.shapes import ShapeRange
from bench_runner.status import NotFast
from tests.backends.graphs import Net, assert_same, cut_of, forward_of, graph_of, noise
from tests.harness import config_of, needs

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
ROWS = noise((1, 4, 4), (2, 8, 4), (2, 12, 4), (2, 16, 4), (3, 24, 4))


def linear(function, **members):
    return Net(function, layer=nn.Linear(4, 4), **members)


def lengths_in(graph, batch=2):
    return [length for length in range(1, 30) if graph.shapes.covers([(batch, length, 4)])]


def reverses_long_rows(net, x):
    if x.shape[1] > 13:
        x = x.flip(1)
    return net.layer(x)


def keeps_positions(net, x):
    if x.shape[1] > len(net.positions):
        net.positions = torch.arange(x.shape[1]).float()
    return net.layer(x + net.positions[: x.shape[1], None])


def uses_python_numbers(net, x):
    frames = int(math.ceil(x.shape[1] / 3))  # noqa: RUF046
    return net.layer(x[:, :frames]).view(len(x), -1) / math.sqrt(x.shape[1])


def refuses_symbolic_lengths(net, x):
    return net.layer(x) * {4: 1, 8: 2, 12: 3, 16: 4, 24: 5}[x.shape[1]]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("function", "lengths"),
    [
        (lambda net, x: net.layer(x).view(x.shape[0], -1, 16), [8, 12, 16, 20, 24]),  # At 4, it has an axis of 1.
        (reverses_long_rows, range(4, 14)),
        (keeps_positions, range(4, 25)),
        (uses_python_numbers, range(4, 25)),
        (lambda net, x: sum(map(net.layer, x.unbind(1))), [12]),
        (refuses_symbolic_lengths, [12]),
    ],
    ids=["divisible", "branch", "cache", "python numbers", "loop", "untraceable"],
)
def test_a_range_is_all_that_the_graph_holds_for_and_no_more(function, lengths):
    module = linear(function, positions=torch.zeros(0))
    graph = graph_of(module, ROWS)
    assert lengths_in(graph) == list(lengths)
    assert graph.shapes.bounds["size_0"] == (1, 3)
    calls = noise(*((batch, length, 4) for batch in (1, 3) for length in lengths)).calls
    assert_same(forward_of(graph, cut_of(graph)), module, calls)


@pytest.mark.quick
def test_conditions_become_bounds_where_bounds_can_say_them():
    wide = ShapeRange((("a", "b"),), {"a": (1, 10**7), "b": (1, 50)})
    found = narrowed(wide, ["a <= 9000000", "(b // 8) != 0", "(a % 4) == 0", "a*b != 0", "b != 51"])
    assert found.bounds == {"a": (4, 9_000_000), "b": (8, 50)}
    assert set(found.conditions) == {"(a % 4) == 0", "a*b != 0"}
    assert narrowed(wide, ["b >= 30", "b*b < 100"]) is None


@pytest.mark.quick
def test_a_graph_is_shared_by_the_workloads_that_it_holds_for():
    cache = ArtifactCache(Path("cache"), "test")
    module = linear(reverses_long_rows)
    first = graph_of(module, ROWS, cache)
    shorter = graph_of(module, noise((1, 2, 4), (5, 9, 4)), cache)
    longer = graph_of(module, noise((1, 20, 4), (5, 29, 4)), cache)
    assert shorter.name == first.name != longer.name
    assert (lengths_in(shorter), lengths_in(longer)) == (list(range(2, 10)), list(range(20, 30)))
    assert_same(forward_of(shorter, cut_of(shorter)), module, noise((5, 2, 4)).calls)  # from its file


@pytest.mark.quick
def test_other_values_get_another_graph_only_if_python_read_them():
    for function, graphs in [(lambda net, x: net.layer(x), 1), (lambda net, x: x + 1 if x.sum() > 0 else x, 2)]:
        cache = ArtifactCache(Path(f"cache-{graphs}"), "test")
        module = linear(function)
        workloads = [Workload.of_tensors([torch.full((2, 4), value)]) for value in (1.0, -1.0, 1.0)]
        assert len({graph_of(module, workload, cache).name for workload in workloads}) == graphs


@pytest.mark.quick
def test_an_index_is_guarded_on_an_axis_of_any_size():
    module = linear(lambda net, x, index: net.layer(x[index]))
    graph = graph_of(module, Workload([Call((torch.randn(rows, 4), torch.tensor([0, -1]))) for rows in (3, 9)]))
    cut = cut_of(graph)
    (part,) = cut.parts

    def whole(*inputs):
        return cut.whole.values_in(part.module(*[inputs[place] for place in cut.whole.inputs]))[0]

    x = torch.randn(5, 4)
    for forward in (forward_of(graph, cut), whole):
        assert_same(forward, module, [Call((x, torch.tensor([4, -5])))])
        for index in (5, -6):
            with pytest.raises(RuntimeError, match="out of range"):
                forward(x, torch.tensor([0, index]))
        with pytest.raises(RuntimeError, match="NaN"):
            forward(x * math.nan, torch.tensor([0, 1]))


def in_runtime(name, part, file):
    from bench_runner.backends.runtime.onnx_files import write_part

    written = write_part(part, file)
    if name == "openvino":
        from bench_runner.backends.openvino.in_openvino import lasting_core

        compiled = lasting_core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return lambda *inputs: [torch.from_numpy(x) for x in compiled([x.numpy() for x in inputs]).to_tuple()]
    import onnxruntime

    session = onnxruntime.InferenceSession(file)

    def run(*inputs):
        feed = {name: x.contiguous().numpy() for name, x in zip(written.inputs, inputs, strict=True)}
        return [torch.from_numpy(x) for x in session.run(None, feed)]

    return run


def rounds_sizes(net, x):
    """Each of its sizes would be one off somewhere, in fp32 or with a division that rounds towards zero."""
    length = x.shape[1]
    padded = functional.pad(net.layer(x), (0, 0, 0, -(-length // 7) * 7 - length + math.ceil(length / 3)))
    states, _ = net.lstm(padded)
    scaled = functional.interpolate(net.norm(net.convolution(states.transpose(1, 2))), scale_factor=1.5)
    return scaled.reshape(x.shape[0], 2, -1, scaled.shape[-1]).std(-1) + (20 - length) // 3


@pytest.mark.slow
@needs("onnxruntime", "openvino", "onnxscript")
def test_a_runtime_computes_sizes_as_python_does_and_gets_the_modules_own_weights():
    import onnx

    from bench_runner.backends.runtime.onnx_files import with_folded_norms, write_part

    module = linear(
        rounds_sizes, lstm=nn.LSTM(4, 3, batch_first=True), convolution=nn.Conv1d(3, 4, 1), norm=nn.BatchNorm1d(4)
    )
    module.norm.running_var += 1
    graph = graph_of(module, ROWS)
    cut = cut_of(graph)
    assert cut.whole and not cut.in_torch and lengths_in(graph) == list(range(4, 25))
    calls = noise(*((1 + length % 3, length, 4) for length in range(4, 25))).calls
    for name in ("onnxruntime", "openvino"):
        assert_same(forward_of(graph, cut, [in_runtime(name, cut.parts[0], Path(f"{name}.onnx"))]), module, calls)

    part = write_part(cut.parts[0], Path("part.onnx"))
    assert [axes for axes, _ in part.inputs.values()] == [("size_0", "size_1", 4)]
    weights = [onnx.numpy_helper.to_array(weight).tobytes() for weight in onnx.load(part.file).graph.initializer]
    assert module.convolution.weight.detach().numpy().tobytes() in weights
    Path("folded").mkdir()
    folded = {node.op_type: node.name for node in onnx.load(with_folded_norms(part, Path("folded")).file).graph.node}
    assert "BatchNormalization" not in folded and folded["Conv"] in part.nodes["convolution"]


@pytest.mark.slow
@needs("onnxruntime", "onnxscript", "transformers")
def test_a_classifier_is_one_part_for_any_batch_and_length():
    import transformers

    config = transformers.DistilBertConfig(vocab_size=64, dim=8, n_layers=1, n_heads=2, hidden_dim=8)
    module = Net(
        lambda net, *inputs: net.inner(*inputs), inner=transformers.DistilBertForSequenceClassification(config)
    )
    calls = []
    for lengths in ([1], [7], [9, 3], [2, 30, 0, 5]):
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        calls.append(Call((torch.randint(64, mask.shape), mask)))
    graph = graph_of(module, Workload(calls))
    cut = cut_of(graph)
    assert cut.whole and len(cut.whole.conditions) == 1  # for the tokens, since positions only count
    operators = Counter(str(node.target) for node in cut.parts[0].module.graph.nodes)
    assert not operators["aten.index.Tensor"] + operators["aten.expand.default"]
    assert_same(forward_of(graph, cut, [in_runtime("onnxruntime", cut.parts[0], Path("part.onnx"))]), module, calls)


@pytest.mark.slow
@needs("onnxruntime", "onnxscript")
def test_a_sum_that_is_long_in_the_largest_call_is_taken_in_stages():
    module = Net(lambda net, x: (x + 3).mean(1))
    graph = graph_of(module, noise((2, 5000), (2, 3_000_001)))
    cut = cut_of(graph)
    forward = forward_of(graph, cut, [in_runtime("onnxruntime", cut.parts[0], Path("part.onnx"))])
    for length in (5000, 4096 * 4, 3_000_001):
        x = torch.rand(2, length)
        torch.testing.assert_close(forward(x).double(), module(x.double()), rtol=1e-6, atol=0)
    assert graph_of(module, noise((2, 5000), (2, 6000)), graph.cache).name != graph.name


def mode_of(kind, name):
    mode = kind(config_of(f"optimize={name}"), "cpu")
    cache = ArtifactCache(Path("cache"), "test")
    mode.context = Context(Cpu(), cache, cache, "code", None, lambda example: [], "")
    return mode


@pytest.mark.quick
@pytest.mark.parametrize(("kind", "name"), [(CompileMode, "compile"), (RegionalMode, "compile_regional")])
@torch._dynamo.config.patch(recompile_limit=8)
def test_nothing_is_compiled_after_the_build_or_an_exports_first_call(kind, name, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    monkeypatch.setattr(torch, "istft", torch.istft)
    module = nn.Sequential(*(linear(lambda net, x: net.layer(x) * (1 + (x.shape[1] == 7))) for _ in range(2)))
    wide = Workload(ROWS.calls, widened=ROWS.shapes.with_bounds("size_1", 1, 40))
    torch._dynamo.reset()
    program = mode_of(kind, name).build(module, wide)
    assert program.shapes.bounds == {"size_0": (1, 3), "size_1": (2, 40)}
    assert counters["stats"]["unique_graphs"] == 2  # for a batch of 1, and for any other

    unseen = noise((1, 2, 4), (3, 3, 4), (1, 40, 4)).calls
    with torch.inference_mode():
        unseen.append(Call((torch.randn(2, 9, 8)[:1, :5, ::2],)))
    assert_same(program, module, unseen)
    with pytest.raises(NotFast):
        program(torch.randn(2, 7, 4))
    module(torch.randn(2, 7, 4))
    assert counters["stats"]["unique_graphs"] == 2

    torch._dynamo.reset()
    names = {"model": module, "torch": torch, "any_size": any_size, "compiling": compiling, "shapes": shapes}
    exec("\n".join(program.hand_over(Path(), None).code), names)
    names["model"](torch.randn(3, 3, 4))
    assert_same(names["model"], module, unseen)
    assert counters["stats"]["unique_graphs"] == 4
    torch._dynamo.reset()


@pytest.mark.slow
def test_aot_holds_for_a_range_and_any_layout(warm_compiler):
    module = linear(lambda net, x: reverses_long_rows(net, x).relu().cumsum(1))
    program = mode_of(AotMode, "aot").build(module, ROWS)
    assert program.shapes.bounds == {"size_0": (1, 3), "size_1": (4, 13)}
    calls = [*noise((1, 4, 4), (3, 13, 4), (2, 5, 4)).calls, Call((torch.randn(3, 20, 4)[:, :9],))]
    assert_same(program, module, calls)
