"""A cut graph as files: one in ONNX for each part, and the glue."""

import logging
from collections.abc import Sequence
from pathlib import Path

import cloudpickle
import torch
from torch import Tensor

from bench_runner.backends.graph.cutting import Cut, GraphPart
from bench_runner.portable.parts import OnnxModel, OnnxPart, Ports

_OPSET_WITH_BF16 = 22  # Before it, convolutions and pooling have no bf16.


def write_model(cut: Cut, folder: Path) -> None:
    parts = [write_part(part, folder / f"part_{number}.onnx") for number, part in enumerate(cut.parts)]
    torch.save(OnnxModel(cut.glue, parts), folder / "glue.pt", pickle_module=cloudpickle)


def read_model(folder: Path) -> OnnxModel:
    model: OnnxModel = torch.load(folder / "glue.pt", weights_only=False)
    return model.in_folder(folder)


def write_part(part: GraphPart, file: Path) -> OnnxPart:
    """Converts one part to ONNX, and writes it."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists each operator of torchvision that it lacks.
    program = torch.export.export(part.module, part.example, strict=False)
    returned = [node.meta["val"] for node in program.graph.output_node().args[0]]
    inputs = _ports("input", part.example)
    outputs = _ports("output", returned)
    in_bf16 = any(getattr(node.meta.get("val"), "dtype", None) == torch.bfloat16 for node in program.graph.nodes)
    opset = None
    if in_bf16:
        opset = _OPSET_WITH_BF16
    converted = torch.onnx.export(
        program, input_names=list(inputs), output_names=list(outputs), opset_version=opset, dynamo=True, verbose=False
    )
    assert converted is not None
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


def _ports(kind: str, tensors: Sequence[Tensor]) -> Ports:
    return {f"{kind}_{index}": (tuple(x.shape), x.dtype) for index, x in enumerate(tensors)}
