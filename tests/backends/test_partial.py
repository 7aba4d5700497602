"""A model that a mode cannot take whole runs in parts, and a call that a runtime gets wrong stays in torch."""

import zipfile

import pytest
import torch

from bench_runner.backends.workload import Call, Workload
from bench_runner.config.registry import MODES
from bench_runner.models.state import seed_everything
from tests import tricky_models
from tests.exporting.folders import BRIEFLY, alone
from tests.fake_workers import sweep_in_process
from tests.harness import VERIFIED, needs, tricky
from tests.in_process import built

in_a_runtime = needs("onnxruntime", "onnxscript")
BETWEEN_BLOCKS = [*tricky("NumpyBetweenBlocks", "[batch,chunk,8]"), "batch_size=2", "chunk_size=5"]


def row_of(*overrides):
    (row,) = sweep_in_process(*overrides, "suite=inference")
    return row


@pytest.fixture
def build():
    """Builds a module's program in a mode, and puts back what a benchmark switches."""
    threads = torch.get_num_threads()
    jit_autocast = torch._C._jit_set_autocast_mode(True)

    def run(module, mode, *inputs):
        benchmark = built("inference", *tricky("WithSoftplus", "[batch,8]"), "device=cpu")
        config = benchmark.config.model_copy(update={"optimize": MODES.spec(mode)(mode=mode)})
        benchmark.mode = MODES.implementation(mode)(config, "cpu")
        return benchmark.build_program(module.eval(), Workload([Call((x,)) for x in inputs]))

    with torch.no_grad():
        yield run
    torch.set_num_threads(threads)
    torch._C._jit_set_autocast_mode(jit_autocast)


def calls_of(layer, forward, *inputs):
    """Returns how often a layer runs in eager PyTorch."""
    calls = []
    with layer.register_forward_hook(lambda *_: calls.append(1)):
        forward(*inputs)
    return len(calls)


def test_the_largest_parts_are_taken_and_any_other_call_runs_its_own_forward(build, tmp_path):
    module = tricky_models.NumpyBetweenBlocks()
    x = torch.randn(2, 300, 8)
    program = build(module, "jit", x)
    assert program.columns()["fast_parts"] == ["blocks.0", "blocks.1"]
    assert "tricky_models.py" in program.notes.warnings[0]
    first = module.blocks[0].first
    assert calls_of(first, program, x) == 0 and calls_of(first, module, x) == 2
    torch.testing.assert_close(program(-x), module(-x))
    with pytest.warns(UserWarning, match="blocks"):
        torch.testing.assert_close(program(x[:, :7]), module(x[:, :7]))
    program.save(tmp_path / "parts.pt")
    assert zipfile.ZipFile(tmp_path / "parts.pt").namelist() == ["blocks.0-1.pt", "blocks.0-2.pt", "blocks.1-3.pt"]


def test_a_part_with_any_effect_besides_its_output_gives_way_to_its_layers(build):
    module = tricky_models.ReliesOnEffects()
    twin = tricky_models.ReliesOnEffects().eval()
    twin.load_state_dict(module.state_dict())
    program = build(module, "jit", torch.randn(200, 8))
    module.load_state_dict(twin.state_dict())
    layers = [f"blocks.{effect}.layer" for effect in (*module.EFFECTS[1:], "is_set")]
    assert program.columns()["fast_parts"] == ["blocks.none", *layers]
    for call in range(3):
        if call == 2:
            module.blocks["none"].scale = twin.blocks["none"].scale = 3.0
        outputs = []
        for forward in (program, twin):
            seed_everything(call)
            outputs.append(forward(torch.randn(200, 8)))
        torch.testing.assert_close(*outputs)


def test_a_branch_that_inputs_take_both_ways_stays_in_python():
    row = row_of(*tricky("ChoosesAnExpert", "[batch,8]"), "optimize=jit")
    assert (row["status"], row["fast_parts"]) == ("ok", ["experts.0", "experts.1"]), row["error"]


@in_a_runtime
@pytest.mark.slow
def test_the_ranges_of_the_parts_follow_from_the_workloads(build):
    module = tricky_models.NumpyBetweenBlocks()
    program = build(module, "onnxruntime", *(torch.randn(2, length, 8) for length in (5, 9, 20)))
    assert program.columns()["fast_parts"] == ["blocks.0", "blocks.1"]
    (shapes,) = program.ranges
    ((_, most),) = shapes.bounds.values()
    for length in (3, 11, most):
        x = torch.randn(2, length, 8)
        torch.testing.assert_close(program(x), module(x))
        assert calls_of(module.blocks[0].first, program, x) == 0


@in_a_runtime
@pytest.mark.slow
def test_a_model_in_parts_is_verified_and_exported(sweep, cli):
    (row,) = sweep(*BETWEEN_BLOCKS, "suite=inference", "optimize=onnxruntime", base=VERIFIED)
    assert (row["verification"], row["fast_parts"]) == ("passed", ["blocks.0", "blocks.1"]), row["error"]
    assert 0 < row["runtime_share"] < 1 and row["layers_by_type"] == {"fp32": 4}
    cli("export", row["signature"], "--out", "out", "--untrained", *BRIEFLY)
    code = """
        warnings.filterwarnings("error", ".*no speed-up")
        fast = model.load()
        x = torch.randn(2, 5, 8)
        net = original()
        with torch.no_grad():
            expected = net(x)
            torch.testing.assert_close(fast(x), expected)
            model.apply(net)
            torch.testing.assert_close(net(x), expected)
        assert model.calls(net)["fast"] == 1
    """
    alone(code, "out")


@in_a_runtime
@pytest.mark.slow
@pytest.mark.parametrize("is_only_when_fused", [False, True])
def test_a_call_that_the_runtime_gets_wrong_stays_in_torch(build, monkeypatch, is_only_when_fused):
    import onnx

    from bench_runner.backends.onnxruntime.mode import OnnxRuntime

    load = OnnxRuntime.load

    def load_with_a_fault(runtime, part):
        model = onnx.load(part.file)
        inputs = {value.name for value in model.graph.input}
        for node in model.graph.node:
            if node.op_type == "Sin" and not (is_only_when_fused and node.input[0] in inputs):
                node.op_type = "Cos"
        onnx.save(model, part.file)
        return load(runtime, part)

    monkeypatch.setattr(OnnxRuntime, "load", load_with_a_fault)
    module = tricky_models.WithSoftplus(gain=2.0)
    x = torch.randn(4, 8)
    program = build(module, "onnxruntime", x)
    assert list(program.columns()["torch_operators"]) == ["aten.sin"]
    torch.testing.assert_close(program(-x), module(-x))


@in_a_runtime
@pytest.mark.slow
def test_batch_statistics_are_right_in_inference(build):
    module = tricky_models.BatchStatistics()
    x = torch.randn(3, 4, 6)
    torch.testing.assert_close(build(module, "onnxruntime", x)(x + 1), module(x + 1))


@in_a_runtime
@pytest.mark.slow
def test_no_operator_is_blamed_for_amplified_rounding_and_the_mismatch_names_the_layer():
    row = row_of(*tricky("WithSoftplus", "[batch,8]", gain=1e5), "batch_size=8", "optimize=onnxruntime")
    assert (row["status"], row["torch_operators"], row["first_differing_layer"]) == ("mismatch", None, "middle")


@pytest.mark.parametrize(("wrong_in", "setting"), [("trace", "optimize=jit"), ("bf16", "precision=amp_bf16")])
def test_a_mismatch_names_the_first_layer_that_differs(wrong_in, setting):
    row = row_of(*tricky("WithSoftplus", "[batch,8]", wrong_in=wrong_in), setting)
    assert (row["status"], row["first_differing_layer"]) == ("mismatch", "middle") and "middle" in row["error"]
