"""Lets the beams of one input attend to one copy of the encoder's keys and values."""

from typing import Any

import numpy
import openvino
from openvino import opset13 as ops

from bench_runner.backends.openvino.in_openvino_generation import SHARES_KEYS

_ATTENTION = "ScaledDotProductAttention"
_HEADS_LAST = numpy.array([0, 2, 1, 3])


def share_keys_among_beams(decoder: openvino.Model) -> None:
    """Makes an input's beams further queries of its one row. It does nothing unless only attention reads the keys."""
    cross = [port for port in decoder.inputs if port.any_name.startswith("cross.")]
    readers = [target.get_node() for port in cross for target in port.get_target_inputs()]
    shapes = [node for node in readers if node.get_type_name() == "ShapeOf"]
    readers = [node for node in readers if node.get_type_name() != "ShapeOf"]
    if not readers or any(node.get_type_name() != _ATTENTION or node.get_attributes()["causal"] for node in readers):
        return
    sources = ops.gather(ops.shape_of(cross[0]), [0], 0)
    rows_and_length = ops.shape_of(decoder.input("tokens"))
    for shape in shapes:
        _count_beams_in(shape, rows_and_length)
    for attention in {node.get_name(): node for node in readers}.values():
        _fold(attention, sources, rows_and_length)
    decoder.validate_nodes_and_infer_types()
    decoder.set_rt_info("yes", SHARES_KEYS)


def _count_beams_in(shape: Any, rows_and_length: Any) -> None:
    """The trace may take the number of rows from the keys' shape, which will no longer count the beams."""
    sizes = ops.gather(ops.shape_of(shape.input_value(0)), [1, 2, 3], 0)
    with_beams = ops.concat([ops.gather(rows_and_length, [0], 0), sizes], 0)
    shape.output(0).replace(ops.convert(with_beams, shape.get_output_element_type(0)).output(0))


def _fold(attention: Any, sources: Any, rows_and_length: Any) -> None:
    def folded(x: Any) -> Any:
        return _regrouped(x, ops.concat([sources, ops.constant([-1])], 0))

    queries, keys, values, *rest = attention.input_values()
    scale = numpy.float32(keys.get_partial_shape()[3].get_length() ** -0.5)
    if len(rest) > 1:
        scale = rest[1]
    # OpenVINO's own attention would transpose and scale all the keys for each token.
    scores = ops.matmul(ops.multiply(folded(queries), scale), keys, transpose_a=False, transpose_b=True)
    if rest and rest[0].get_partial_shape().rank.get_length():
        rows, length = ops.split(rows_and_length, 0, 2).outputs()
        one = ops.constant([1])
        mask = ops.broadcast(rest[0], ops.concat([rows, one, length, one], 0), broadcast_spec="BIDIRECTIONAL")
        scores = ops.add(scores, folded(mask))
    attended = ops.matmul(ops.softmax(scores, -1), values, transpose_a=False, transpose_b=False)
    attention.output(0).replace(_regrouped(attended, rows_and_length).output(0))


def _regrouped(x: Any, rows_and_length: Any) -> Any:
    """Divides the queries of (rows, heads, queries, features) anew among the rows."""
    unchanged = ops.constant([0, 0])
    shape = ops.concat([rows_and_length, unchanged], 0)
    return ops.transpose(ops.reshape(ops.transpose(x, _HEADS_LAST), shape, special_zero=True), _HEADS_LAST)
