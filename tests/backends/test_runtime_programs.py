"""A runtime's program at sizes that it was not traced at, from several threads, and without torch."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch import nn

from bench_runner.backends.artifact_cache import ArtifactCache
from bench_runner.backends.context import Context
from bench_runner.backends.workload import Call, Workload
from bench_runner.config.registry import MODES
from bench_runner.devices.cpu import Cpu
from bench_runner.portable.pool import Pool
from bench_runner.portable.shapes import ShapeRange
from bench_runner.verify.checks.limits import INT8_TOLERANCE
from tests.harness import ROOT, config_of, needs

pytestmark = needs("onnxruntime", "openvino", "onnxscript")
each_runtime = pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
WITHOUT_TORCH = """
import json, pathlib, sys, numpy
sys.modules["torch"] = None
from bench_runner.portable import numpy_model, usage_statistics
usage_statistics.switch_off_usage_statistics()
from bench_runner.backends.{runtime} import in_{runtime}
folder = pathlib.Path(".")
{code}
tokens = numpy.array([[1, 9, 2, 9, 3, 9]])[:, ::2]
tokens.flags.writeable = False
result = model(tokens, numpy.ones_like(tokens))
assert type(result["states"]) is tuple and "openvino.tools.ovc" not in sys.modules
print(json.dumps(result["pooled"].tolist()))
"""


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(50, 32)
        self.projections = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, tokens, mask):
        x = self.words(tokens)
        heads = [layer(x).unflatten(-1, (4, 8)).transpose(1, 2) for layer in self.projections[:3]]
        attended = nn.functional.scaled_dot_product_attention(*heads, mask.bool()[:, None, None])
        states = self.projections[3](attended.transpose(1, 2).flatten(2))
        return {"pooled": states.mean(1), "states": (states,)}


def texts(batch, length):
    generator = torch.Generator().manual_seed(batch * 100 + length)
    lengths = torch.randint(1, length + 1, (batch, 1), generator=generator)
    return torch.randint(50, (batch, length), generator=generator), (torch.arange(length) < lengths).long()


MODULE = Encoder().eval().requires_grad_(False)
RANGE = ShapeRange((("batch", "length"),) * 2, {"batch": (1, 9), "length": (1, 40)})
WORKLOAD = Workload([Call(texts(*sizes)) for sizes in ((2, 9), (3, 12), (6, 25))], widened=RANGE)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Builds each program once, and all from one graph."""
    cache = ArtifactCache(tmp_path_factory.mktemp("cache"), "test")
    samples = [texts(*sizes) for sizes in ((9, 1), (9, 2), (8, 3), (4, 30), (8, 11), (2, 500))]
    programs = {}

    def program(runtime, precision="fp32"):
        if (runtime, precision) not in programs:
            mode = MODES.implementation(runtime)(config_of(f"optimize={runtime}", f"precision={precision}"), "cpu")
            mode.context = Context(Cpu(), cache, cache, "code", "pooled", lambda example: samples, "texts")
            with torch.no_grad():
                programs[runtime, precision] = mode.build(MODULE, WORKLOAD)
        return programs[runtime, precision]

    return program


def error_of(program, inputs):
    (states,) = program(*inputs)["states"]
    (expected,) = MODULE(*inputs)["states"]
    return float((states - expected).norm() / expected.norm())


@each_runtime
@pytest.mark.slow
def test_it_holds_at_any_size_and_for_a_text_of_nothing_but_padding(build, runtime):
    program = build(runtime)
    assert program.shapes.bounds == RANGE.bounds
    tokens, mask = texts(3, 7)
    mask[1] = 0
    for inputs in (texts(1, 1), texts(9, 40), texts(1, 17), (tokens, mask), (tokens.T, mask.T)):
        assert error_of(program, inputs) < 1e-5
    with pytest.raises(RuntimeError, match="out of range"):
        program(tokens + 50, mask)


@pytest.mark.parametrize(
    ("runtime", "precision"), [("onnxruntime", "int8"), ("onnxruntime", "int8_dynamic"), ("openvino", "int8")]
)
@pytest.mark.slow
def test_int8_is_calibrated_on_many_sizes_and_holds_at_others(build, runtime, precision):
    program = build(runtime, precision)
    assert program.columns()["layers_by_type"]["int8"] >= 4
    for sizes in ((1, 2), (9, 40)):
        assert 1e-4 < error_of(program, texts(*sizes)) < INT8_TOLERANCE


@each_runtime
@pytest.mark.slow
def test_overlapping_calls_each_keep_their_own_result(build, runtime):
    program = build(runtime)
    calls = [tuple(x.roll(shift, 1) for x in texts(batch, 20)) for shift in range(20) for batch in (1, 9)]
    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(lambda inputs: program(*inputs), calls))
    for inputs, result in zip(calls, results, strict=True):
        torch.testing.assert_close(result, MODULE(*inputs), atol=1e-5, rtol=1e-5)


@each_runtime
@pytest.mark.slow
def test_its_numpy_code_runs_where_torch_cannot_be_imported(build, runtime, tmp_path):
    recipe = build(runtime).hand_over(tmp_path, lambda value, file: None)
    assert recipe.runs_side_by_side
    code = WITHOUT_TORCH.format(runtime=runtime, code="\n".join(recipe.numpy_code))
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env={"PYTHONPATH": str(ROOT)})
    expected = MODULE(torch.tensor([[1, 2, 3]]), torch.ones(1, 3))["pooled"]
    torch.testing.assert_close(torch.tensor(json.loads(printed)), expected)


@pytest.mark.slow
def test_onnx_runtime_gets_attention_as_one_operator(build, tmp_path):
    import onnx

    build("onnxruntime").hand_over(tmp_path, lambda value, file: None)
    (file,) = tmp_path.glob("*.onnx")
    operators = [node.op_type for node in onnx.load(file).graph.node]
    assert operators.count("Attention") == 1 and "Softmax" not in operators


@pytest.mark.slow
def test_the_runner_for_cuda_binds_any_size_and_returns_tensors_of_its_own(build):
    from bench_runner.backends.onnxruntime.in_onnxruntime_cuda import OrtCudaSession

    program = build("onnxruntime")
    (part,) = program.model.parts
    run = OrtCudaSession(part, "cpu", has_torch_between=False, provider_options={})
    assert "Softmax" in run.work_on_cpu() and "Shape" not in run.work_on_cpu()
    calls = [texts(2, 5), texts(1, 30), tuple(x.flip(0) for x in texts(2, 5))]
    results = [run(*(inputs[place] for place in program.model.whole.inputs)) for inputs in calls]
    for inputs, outputs in zip(calls, results, strict=True):
        pooled, states = program.model.whole.values_in(outputs)
        torch.testing.assert_close({"pooled": pooled, "states": (states,)}, MODULE(*inputs))


@pytest.mark.quick
def test_calibration_keeps_to_the_range_or_else_takes_the_workloads_calls(tmp_path):
    cache = ArtifactCache(tmp_path, "test")
    inside = texts(2, 40)
    context = Context(Cpu(), cache, cache, "code", None, lambda example: [texts(2, 41), inside], "")
    assert context.calibration_for(WORKLOAD) == [inside]
    context = replace(context, calibration=lambda example: [texts(2, 41)])
    assert context.calibration_for(WORKLOAD) == [call.tensors for call in WORKLOAD.calls]


@pytest.mark.quick
def test_a_pool_grows_only_for_calls_that_overlap_and_only_so_far():
    pool = Pool(object, most=2, ready=[])
    with pool.lent() as first:
        pass
    taken = []

    def take():
        with pool.lent() as member:
            taken.append(member)

    third = threading.Thread(target=take)
    with pool.lent() as again, pool.lent() as second:
        third.start()
        third.join(0.05)
        assert again is first and second is not first and not taken
    third.join()
    assert taken[0] in (first, second)
