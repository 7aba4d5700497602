"""A cut graph as files: one in ONNX for each part, and the glue."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
import onnx_ir
import torch
from onnxscript import optimizer
from torch import Tensor

from bench_runner.backends.graph.cutting import Cut, GraphPart
from bench_runner.backends.graph.sizes import InputSizes
from bench_runner.backends.runtime.onnx_conversion import convert
from bench_runner.portable.parts import OnnxModel, OnnxPart, Ports

_BATCH_NORM = "BatchNormalization"


def write_model(cut: Cut, folder: Path) -> None:
    parts = [write_part(part, folder / f"part_{number}.onnx") for number, part in enumerate(cut.parts)]
    torch.save(OnnxModel(cut.glue, parts, cut.whole), folder / "glue.pt", pickle_module=cloudpickle)


def read_model(folder: Path) -> OnnxModel:
    model: OnnxModel = torch.load(folder / "glue.pt", weights_only=False)
    return model.in_folder(folder)


def write_part(part: GraphPart, file: Path) -> OnnxPart:
    """Converts one part to ONNX, and writes it."""
    given, returned = _borders(part)
    sizes = part.sizes or InputSizes([], None)
    inputs = _ports("input", given, sizes)
    outputs = _ports("output", returned, sizes)
    converted = convert(part, list(inputs), list(outputs))
    _optimize(converted.model)
    nodes: dict[str, list[str]] = {}
    layer = next(iter(part.layers.values()), "")
    for number, node in enumerate(converted.model.graph):
        weights = [value.name for value in node.inputs if value and value.name in part.layers]
        if weights:  # A node with no weights counts to the layer before it.
            layer = part.layers[weights[0]]
        node.name = f"{layer}#{node.op_type}{number}#"  # The end mark survives what a runtime appends.
        nodes.setdefault(layer, []).append(node.name)
        node.metadata_props.clear()  # the paths of this machine, and most of the file
    graph = converted.model.graph
    graph.metadata_props.clear()
    for value in (*graph.inputs, *graph.outputs, *graph.initializers.values()):
        value.metadata_props.clear()
    converted.save(file, external_data=True)
    return OnnxPart(file, inputs, outputs, nodes)


def _optimize(model: onnx_ir.Model) -> None:
    """Tidies the graph, but leaves the weights as the module has them, so that an export can store them once.

    A runtime folds batch norm into the convolution when it loads. Under another name, the optimizer leaves it alone.
    """
    norms = [node for node in model.graph if node.op_type == _BATCH_NORM and len(node.outputs) == 1]
    for node in norms:
        node.op_type = f"Kept{_BATCH_NORM}"
    optimizer.optimize_ir(model)
    for node in norms:
        node.op_type = _BATCH_NORM


def with_folded_norms(part: OnnxPart, folder: Path) -> OnnxPart:
    """Returns the part with its batch norms folded into the weights, as a quantizer needs it. It may write a file."""
    model = onnx_ir.load(part.file)
    if not any(node.op_type == _BATCH_NORM for node in model.graph):
        return part

    def weight_of(node: onnx_ir.Node) -> str | None:
        weight = node.inputs[1] if node.op_type in ("Conv", "ConvTranspose", "Gemm") else None
        return weight.name if weight else None

    names = {weight_of(node): node.name for node in model.graph}
    optimizer.optimize_ir(model, num_iterations=1)
    for node in model.graph:
        if weight_of(node) and "#" not in str(node.name):
            node.name = names.get(weight_of(node), node.name)
    file = folder / part.file.name
    onnx_ir.save(model, file, external_data=f"{file.name}.data")
    return replace(part, file=file)


def _borders(part: GraphPart) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """The part's inputs and outputs, as tensors that have their shapes and types."""
    if part.sizes is None:
        return part.example, part.module(*part.example)
    graph = part.module.graph
    returned: Any = graph.output_node().args[0]
    return [node.meta["val"] for node in graph.find_nodes(op="placeholder")], [node.meta["val"] for node in returned]


def _ports(kind: str, tensors: Sequence[Tensor], sizes: InputSizes) -> Ports:
    return {f"{kind}_{index}": (sizes.axes(x), x.dtype) for index, x in enumerate(tensors)}
