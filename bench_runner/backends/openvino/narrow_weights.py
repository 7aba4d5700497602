"""Stores weights in 16 bits where that changes none of them, as when they come from a 16-bit checkpoint.

A step of decoding waits for its weights to be read. OpenVINO widens these as it reads them, and still computes in fp32.
"""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy
import openvino
import torch
from openvino import opset13 as ops

_TYPES = {torch.float16: openvino.Type.f16, torch.bfloat16: openvino.Type.bf16}
_SUFFIX = "/widened"


def save_with_narrow_weights(graph: openvino.Model, file: Path) -> None:
    for node in graph.get_ordered_ops():
        if _is_matrix_of_a_product(node) and (narrow := _in_16_bits(node.data)) is not None:
            widened = ops.convert(narrow, openvino.Type.f32, name=node.get_friendly_name() + _SUFFIX)
            node.output(0).replace(widened.output(0))
    openvino.save_model(graph, file, compress_to_fp16=False)
    _mark_as_compressed(file)


def _is_matrix_of_a_product(node: Any) -> bool:
    if node.get_type_name() != "Constant" or node.get_element_type() != openvino.Type.f32 or len(node.shape) != 2:
        return False
    return _feeds_a_product(node)


def _feeds_a_product(node: Any) -> bool:
    readers = [target.get_node() for target in node.output(0).get_target_inputs()]
    return any(
        reader.get_type_name() == "MatMul" or (reader.get_type_name() == "Transpose" and _feeds_a_product(reader))
        for reader in readers
    )


def _in_16_bits(matrix: numpy.ndarray) -> Any:
    """Returns a constant with exactly these values, or None if neither type holds them."""
    weight = torch.tensor(matrix)
    for dtype, element_type in _TYPES.items():
        narrow = weight.to(dtype)
        if torch.equal(narrow.float(), weight):
            tensor = openvino.Tensor(element_type, list(matrix.shape))
            tensor.data.view(numpy.int16)[:] = narrow.view(torch.int16).numpy()
            return openvino.op.Constant(tensor)
    return None


def _mark_as_compressed(file: Path) -> None:
    """Without this mark, which its Python API cannot set, OpenVINO would widen the weights once and for all."""
    tree = ElementTree.parse(file)
    for layer in tree.iter("layer"):
        if layer.attrib["name"].endswith(_SUFFIX):
            ElementTree.SubElement(
                ElementTree.SubElement(layer, "rt_info"), "attribute", name="decompression", version="0"
            )
    tree.write(file)
