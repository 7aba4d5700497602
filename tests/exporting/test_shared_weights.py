"""A finished folder holds each weight once, and notices damage."""

from pathlib import Path

import numpy
import pytest
import torch
from torch import nn

from bench_runner.exporting import pickling, support
from bench_runner.exporting.finishing import finish
from bench_runner.exporting.shared_weights import share_weights
from bench_runner.portable import storage, weights_file
from bench_runner.portable.arguments import CallForm
from bench_runner.portable.weights_file import DamagedExport
from tests.harness import needs, write

pytestmark = pytest.mark.quick
FOLDER = Path("out")
ORIGINAL = FOLDER / "original.pt"
WEIGHTS = FOLDER / "artifacts/weights.bin"


@pytest.fixture
def net():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(200, 300, bias=False), nn.Linear(300, 100, bias=False)).requires_grad_(False)
    FOLDER.mkdir()
    pickling.write(net, ORIGINAL)
    return net


def write_graph(net, file):
    """One weight is transposed, as exporters have it, and the other is as in the module."""
    import onnx
    from onnx import helper, numpy_helper

    weights = [
        numpy_helper.from_array(net[0].weight.T.numpy(), "a"),
        numpy_helper.from_array(net[1].weight.numpy(), "b"),
    ]
    nodes = [helper.make_node("MatMul", ["x", "a"], ["h"]), helper.make_node("Gemm", ["h", "b"], ["y"], transB=1)]
    x, y = (helper.make_tensor_value_info(name, 1, [2, width]) for name, width in (("x", 200), ("y", 100)))
    graph = helper.make_graph(nodes, "net", [x], [y], weights)
    file.parent.mkdir(parents=True)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    onnx.save(model, file, save_as_external_data=True, location=f"{file.name}.data")
    return file


def share_of_weights(net):
    held = sum(file.stat().st_size for file in FOLDER.rglob("*") if file.is_file())
    return held / sum(weight.nbytes for weight in net.parameters())


def assert_is_saved(net):
    saved = storage.read(ORIGINAL).state_dict()
    torch.testing.assert_close(saved, net.state_dict(), rtol=0, atol=0, check_stride=True)


@needs("onnxruntime")
def test_two_graphs_and_the_module_share_their_weights(net):
    import onnxruntime

    graphs = [write_graph(net, FOLDER / f"artifacts/1/program_{number}/part_0.onnx") for number in (1, 2)]
    assert share_of_weights(net) > 3
    share_weights(FOLDER)
    weights_file.check(FOLDER)
    assert share_of_weights(net) < 1.03
    assert_is_saved(net)
    x = torch.randn(2, 200)
    for graph in graphs:
        (y,) = onnxruntime.InferenceSession(weights_file.graph(graph)).run(None, {"x": x.numpy()})
        numpy.testing.assert_allclose(y, net(x), atol=1e-5)


@needs("openvino")
def test_openvinos_own_format_shares_them_too(net):
    import openvino

    from bench_runner.backends.openvino.in_openvino import lasting_core

    graph = FOLDER / "artifacts/1/part_0.xml"
    openvino.save_model(lasting_core().read_model(write_graph(net, Path("else/net.onnx"))), graph, False)
    share_weights(FOLDER)
    assert share_of_weights(net) < 1.04
    assert_is_saved(net)
    file = weights_file.graph(graph)
    model = lasting_core().read_model(file, weights_file.data_of(file))
    x = torch.randn(2, 200)
    compiled = lasting_core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    numpy.testing.assert_allclose(compiled(x.numpy())[0], net(x), atol=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_module_takes_its_weights_from_a_trace(net):
    trace = FOLDER / "artifacts/1/trace.pt"
    trace.parent.mkdir(parents=True)
    torch.jit.freeze(torch.jit.trace(net.eval(), torch.randn(2, 200))).save(trace)
    share_weights(FOLDER)
    assert share_of_weights(net) < 1.04
    assert_is_saved(net)


def test_tensors_are_tied_just_as_they_were():
    tied = torch.ones(200, 200)
    FOLDER.mkdir()
    pickling.write({"tied": tied, "view": tied[1], "equal": tied.clone()}, ORIGINAL)
    share_weights(FOLDER)
    assert WEIGHTS.stat().st_size == tied.nbytes
    first = storage.read(ORIGINAL)
    first["tied"] += 1
    assert (first["view"] == 2).all() and (first["equal"] == 1).all()
    assert (storage.read(ORIGINAL)["tied"] == 1).all()


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 3] ^= 1
    file.write_bytes(content)


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-100])


@needs("onnx")
@pytest.mark.parametrize("damage", [flip_a_bit, cut_short, Path.unlink])
def test_a_damaged_file_is_named(net, damage):
    graph = write_graph(net, FOLDER / "artifacts/1/part_0.onnx")
    share_weights(FOLDER)
    checks = {"programs": lambda: weights_file.check(FOLDER), "module": lambda: storage.read(ORIGINAL)}
    readers = {WEIGHTS: ["programs", "module"], weights_file.graph(graph): ["programs"], ORIGINAL: ["module"]}
    for file, names in readers.items():
        content = file.read_bytes()
        damage(file)
        for name in names:
            with pytest.raises(DamagedExport, match=file.name):
                checks[name]()
        file.write_bytes(content)


def test_the_support_package_holds_what_is_imported_and_is_named_by_that():
    def packed(folder, *modules):
        write(f"{folder}/model.py", f"def load():\n    from {support.package_name()} import {', '.join(modules)}\n")
        support.copy_into(Path(folder))
        pickling.write(CallForm(()), Path(folder, "form.pt"))
        finish(Path(folder))
        (package,) = Path(folder).glob("support_*")
        assert package.name in Path(folder, "model.py").read_text()
        return package.name, {file.stem for file in package.iterdir()}

    name, modules = packed("a", "routing")
    assert modules == {"__init__", "routing", "shapes", "status", "arguments", "outputs"}
    assert packed("b", "shapes", "routing")[0] == name != packed("c", "shapes")[0]
