"""A cut graph as files: one in ONNX for each part, and the glue."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cloudpickle
import torch
from torch import Tensor

from bench_runner.exporting.cutting import Cut, Part
from bench_runner.exporting.glue import Glue

Ports = dict[str, tuple[tuple[int, ...], torch.dtype]]  # the shape and type of each input or output, by its name


@dataclass(frozen=True)
class OnnxPart:
    file: Path
    inputs: Ports
    outputs: Ports
    nodes: dict[str, list[str]]  # by the model's layer. Those with no weights count to the layer before them.

    def nodes_of(self, layers: Collection[str]) -> list[str]:
        return [node for layer in layers for node in self.nodes.get(layer, ())]


@dataclass(frozen=True)
class OnnxModel:
    glue: Glue
    parts: list[OnnxPart]

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(layer for part in self.parts for layer in part.nodes))


def write_model(cut: Cut, folder: Path) -> None:
    parts = [write_part(part, folder / f"part_{number}.onnx") for number, part in enumerate(cut.parts)]
    torch.save(OnnxModel(cut.glue, parts), folder / "glue.pt", pickle_module=cloudpickle)


def read_model(folder: Path) -> OnnxModel:
    model: OnnxModel = torch.load(folder / "glue.pt", weights_only=False)
    return OnnxModel(model.glue, [replace(part, file=folder / part.file.name) for part in model.parts])


def write_part(part: Part, file: Path) -> OnnxPart:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists each operator of torchvision that it lacks.
    program = torch.export.export(part.module, part.example, strict=False)
    returned = [node.meta["val"] for node in program.graph.output_node().args[0]]
    inputs, outputs = _ports("input", part.example), _ports("output", returned)
    converted = torch.onnx.export(
        program, input_names=list(inputs), output_names=list(outputs), dynamo=True, verbose=False
    )
    assert converted is not None
    nodes: dict[str, list[str]] = {}
    layer = next(iter(part.layers.values()), "")
    for number, node in enumerate(converted.model.graph):
        layer = next((part.layers[one.name] for one in node.inputs if one and one.name in part.layers), layer)
        node.name = f"{layer}#{node.op_type}{number}#"  # The end mark survives what a runtime appends.
        nodes.setdefault(layer, []).append(node.name)
        node.metadata_props.clear()  # the paths of this machine, and most of the file
    converted.save(file, external_data=True)
    return OnnxPart(file, inputs, outputs, nodes)


def _ports(kind: str, tensors: Sequence[Tensor]) -> Ports:
    return {f"{kind}_{place}": (tuple(x.shape), x.dtype) for place, x in enumerate(tensors)}
