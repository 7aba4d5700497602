"""Stores a generating model's weights in int8 with NNCF."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy
import openvino
from torch import Tensor, nn

from bench_runner.backends.openvino.in_openvino import read_graph

_CORNER = 32  # the rows and columns of a weight by which it is recognised
_CONVOLUTIONS = ["Convolution", "GroupConvolution"]  # They would compute in float anyway.


def layers_of(model: Any) -> dict[str, Tensor]:
    """Returns the matrices that may be in int8, by their layer. A tied one goes by the last layer that has it."""
    tokens = model.get_input_embeddings().weight
    paths = {}
    for path, layer in model.named_modules():
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        # Embeddings of positions are small, and sensitive.
        if weight is not None and weight.dim() == 2 and (weight is tokens or not isinstance(layer, nn.Embedding)):
            paths[weight] = path
    return {path: weight for weight, path in paths.items()}


def compress(model: Any, graphs: Path, folder: Path, float_layers: Collection[str]) -> None:
    """Writes the graphs into `folder`, with the weights of all other layers in int8."""
    import nncf

    weights = layers_of(model)
    in_float = set().union(*(_marks_of(weights[name]) for name in float_layers))
    in_int8 = set().union(*(_marks_of(weights[name]) for name in weights.keys() - set(float_layers)))
    for file in graphs.glob("*.xml"):
        graph = read_graph(file)
        ignored = []
        for op in graph.get_ops():
            kind = op.get_type_name()
            marks = _marks_read_by(op) if kind in ("MatMul", "Gather") else set()
            if marks & in_float or (kind == "Gather" and not marks & in_int8):
                ignored.append(op.get_friendly_name())
        scope = nncf.IgnoredScope(names=ignored, types=_CONVOLUTIONS, validate=False)
        graph = nncf.compress_weights(graph, mode=nncf.CompressWeightsMode.INT8_ASYM, ignored_scope=scope)
        openvino.save_model(graph, folder / file.name, compress_to_fp16=False)


def _mark(matrix: numpy.ndarray) -> bytes:
    """Returns the signs of a matrix's corner. Converting drops a weight's name, and may scale or transpose it."""
    return repr(matrix.shape).encode() + (matrix[:_CORNER, :_CORNER] > 0).tobytes()


def _marks_of(weight: Tensor) -> set[bytes]:
    matrix = weight.detach().numpy()
    return {_mark(matrix), _mark(matrix.T)}


def _marks_read_by(op: Any) -> set[bytes]:
    marks = set()
    for value in op.input_values():
        node = value.get_node()
        while node.get_type_name() in ("Convert", "Transpose"):
            node = node.input_value(0).get_node()
        if node.get_type_name() == "Constant" and len(node.shape) == 2:
            marks.add(_mark(node.data))
    return marks
