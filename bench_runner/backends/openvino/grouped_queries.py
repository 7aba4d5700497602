"""Lets OpenVINO fuse attention with its cache where several heads share their keys and values, as in Llama."""

from typing import Any

import openvino
from openvino import opset13 as ops


def repeat_heads_fusably(decoder: openvino.Model) -> None:
    """Repeats the cache's heads in the form that the runtime knows. In any other, each token copies the whole cache."""
    for attention in decoder.get_ordered_ops():
        if attention.get_type_name() != "ScaledDotProductAttention":
            continue
        for port in attention.inputs()[1:3]:
            cached = _before_repeating(port.get_source_output())
            if cached is None:
                continue
            _, heads, _, features = port.get_partial_shape()
            times = heads.get_length() // cached.get_partial_shape()[1].get_length()
            repeated = ops.broadcast(ops.unsqueeze(cached, 2), [1, 1, times, 1, 1], broadcast_spec="BIDIRECTIONAL")
            shape = [0, heads.get_length(), -1, features.get_length()]
            port.replace_source_output(ops.reshape(repeated, shape, special_zero=True).output(0))
    decoder.validate_nodes_and_infer_types()


def _before_repeating(repeated: Any) -> Any:
    """Returns the cache's tensor, if this one is that with each head repeated. Else returns None."""
    chain = [repeated]
    for kind in ("Reshape", "Broadcast", "Unsqueeze"):
        node = chain[-1].get_node()
        if node.get_type_name() != kind:
            return None
        chain.append(node.input_value(0))
    *_, with_new_axis, cached = chain
    if cached.get_node().get_type_name() != "Concat" or with_new_axis.get_partial_shape()[2] != 1:
        return None
    shapes = (repeated.get_partial_shape(), cached.get_partial_shape())
    return cached if all(shape[1].is_static and shape[3].is_static for shape in shapes) else None
