"""A mode makes programs, and each keeps what is its own."""

import ast
import copy
import json
from pathlib import Path

import pytest
import torch
from torch import nn

from bench_runner.backends.advice import snippet
from bench_runner.backends.jit.mode import JitMode
from bench_runner.backends.notes import BuildNotes, columns_of
from bench_runner.backends.spec import Usage
from bench_runner.benchmarks.spec import TrainSpec
from bench_runner.devices.spec import CPU
from bench_runner.exporting import support
from bench_runner.models.training.updater import Updater
from bench_runner.plugins.worker import Mode, Program, Recipe, Unsupported, Workload
from bench_runner.portable import switches
from bench_runner.portable.call_context import CallContext
from bench_runner.portable.training import Numbers, TrainingStep
from tests.harness import config_of, known
from tests.in_process import built

pytestmark = pytest.mark.quick
WORKLOAD = Workload.of_tensors([torch.ones(1, 2)])


def scaling(factor):
    layer = nn.Linear(2, 2, bias=False).eval()
    layer.weight.data = factor * torch.eye(2)
    return layer


class KeepsItsLastModule(Mode):
    """A plug-in as the manual describes it, with what `wrap` built in an attribute."""

    def wrap(self, module, inputs):
        self.factor = module.weight[0, 0].item()
        return super().wrap(module, inputs)

    def save(self, path):
        path.write_text(json.dumps(self.factor))

    def hand_over(self, folder):
        return Recipe([f"model = lambda x: {self.factor} * x"])


def test_one_mode_builds_several_programs_and_each_saves_its_own():
    mode = JitMode(config_of("optimize=jit"), "cpu")
    with switches.no_jit_autocast():
        programs = {factor: mode.build(scaling(factor), WORKLOAD) for factor in (2, 3)}
    for factor, program in programs.items():
        program.save(Path("trace.pt"))
        assert program(torch.ones(1, 2)).eq(factor).all()
        assert torch.jit.load("trace.pt")(torch.ones(1, 2)).eq(factor).all()


def test_a_mode_with_only_wrap_hands_over_each_of_its_programs():
    mode = KeepsItsLastModule(config_of(), "cpu")
    first, second = (mode.build(scaling(factor), WORKLOAD) for factor in (2, 3))
    assert first.hand_over(Path(), write=None).code == ["model = lambda x: 2.0 * x"]
    assert second.hand_over(Path(), write=None).code == ["model = lambda x: 3.0 * x"]
    second.save(Path("factor.json"))
    assert json.loads(Path("factor.json").read_text()) == 3


def test_a_program_that_does_not_say_how_to_load_it_is_not_exported():
    class Other(Mode):
        pass

    config = config_of()
    for program in (Other(config, "cpu").build(scaling(2), WORKLOAD), Program(config, scaling(2))):
        with pytest.raises(Unsupported, match="hand_over"):
            program.hand_over(Path(), write=None)


def test_the_columns_of_several_programs_add_up():
    first, second = (BuildNotes(config_of("precision=amp_bf16")) for _ in range(2))
    first.note_types({"bf16": 1, "fp32": 2})
    second.note_types({"bf16": 4})
    first.export_s = 1.0
    second.export_s = 2.0
    second.is_export_reused = False
    assert columns_of([first, second]) == {
        "layers_by_type": {"bf16": 5, "fp32": 2},
        "compute_type": "bf16+fp32",
        "export_s": 3.0,
        "export_reused": False,
    }


def test_a_benchmark_times_its_program_on_its_workload_and_the_advice_gives_the_same():
    benchmark = built("inference", *known("linear", "[batch,4]", size=4), "batch_size=3", "precision=amp_bf16")
    (call,) = benchmark.workload.calls
    (program,) = benchmark.programs
    assert (call.shapes, call.count) == ([[3, 4]], 1)
    names = {"model": benchmark.eager_module, "x": call.tensors[0]}
    exec("\n".join(program.advice(Usage(CPU, is_training=False), input_axes=2)), names)
    benchmark.step()
    assert names["y"].dtype == torch.bfloat16 and torch.equal(names["y"], benchmark.output)


def test_the_timed_the_exported_and_the_advised_fp16_step_give_the_same_weights():
    torch.manual_seed(0)
    start = nn.Linear(4, 2)
    x = torch.randn(3, 4)
    target = torch.randn(3, 2)
    config = config_of("precision=fp16")
    timed, exported, advised = (copy.deepcopy(start) for _ in range(3))

    def loss_fn(output, target):
        return nn.functional.mse_loss(output, target) / 16

    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.5)

    with torch.enable_grad():
        updater = Updater(list(timed.parameters()), TrainSpec(lr=0.5, momentum=0), config.precision, "cpu")
        timed.half()
        updater.start()
        updater.backward(loss_fn(timed(x.half()).float(), target))
        updater.update()

        step = TrainingStep(
            exported,
            sgd(exported),
            loss_of=lambda forward: loss_fn(forward(x).float(), target),
            numbers=Numbers("cpu", weights=torch.float16),
            context=CallContext("cpu"),
            build=lambda model, example: model,
        )
        step()

        names = {"model": advised, "x": x, "target": target, "loss_fn": loss_fn, "optimizer": sgd(advised)}
        exec("\n".join(snippet(config.setting, Usage(CPU, is_training=True), type(config.model), 2)), names)
    assert not torch.equal(timed.weight, start.weight.half())
    assert torch.equal(timed.weight, exported.weight) and torch.equal(timed.weight, advised.weight)


def test_an_exports_support_package_has_each_runtime_and_imports_only_itself():
    sources = support.sources()
    assert {"in_onnxruntime", "in_openvino", "in_tensorrt"} <= sources.keys()
    for name, text in sources.items():
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and node.module:
                assert node.module in sources if node.level else not node.module.startswith("bench_runner"), name
