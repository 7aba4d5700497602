"""Turns the attention that an ONNX graph spells out into one operator, which ONNX Runtime runs faster on a CPU.

That kernel reads the heads where they lie, and adds the mask without a pass of its own. ONNX Runtime's own fusions know
only the forms of the older exporter.
"""

import os
from pathlib import Path

import numpy
import onnx
import onnx_ir as ir

from bench_runner.backends.onnxruntime.attention_patterns import (
    HEADS_LAST,
    Attention,
    Axis,
    Heads,
    attentions_in,
    axes_of,
)
from bench_runner.backends.onnxruntime.graph_edits import Inserter, made_by, replace_value, tidy

_OPSET = 23  # the first with Attention
_LEAST_OPSET = 20  # From it on, only GroupNormalization has changed its meaning.


def with_fused_attention(file: Path) -> Path:
    """Returns a graph beside this one that shares its weights, or the file itself if it has no attention to fuse."""
    fused = file.with_suffix(".fused.onnx")
    if fused.exists():
        return fused
    model = ir.load(file)
    graph = model.graph
    opset = graph.opset_imports.get("", 0)
    if opset < _LEAST_OPSET or any(node.op_type == "GroupNormalization" for node in graph.all_nodes()):
        return file
    masks: dict[tuple[ir.Value, Axis], ir.Value] = {}
    is_changed = False
    for attention in filter(_suits_the_kernel, attentions_in(graph)):
        _fuse(attention, masks)
        is_changed = True
    if not is_changed:
        return file
    graph.opset_imports[""] = max(opset, _OPSET)
    tidy(model)
    unfinished = file.with_suffix(f".{os.getpid()}")  # Another process may be about to read the same graph.
    onnx.save(ir.to_proto(model), unfinished, format="protobuf")
    return unfinished.rename(fused)


def _suits_the_kernel(attention: Attention) -> bool:
    """The kernel takes a fixed number of heads, and broadcasts nothing but the mask."""
    if attention.scale <= 0:
        return False
    batch, query_count, head_count, _ = attention.queries.shape
    for heads in (attention.queries, attention.keys, attention.values):
        items, _, number, channels = heads.shape
        if items is None or (items, number) != (batch, head_count) or {type(number), type(channels)} != {int}:
            return False
    if attention.mask is None:
        return True
    mask = axes_of(attention.mask)
    scores = [batch, head_count, query_count, attention.keys.shape[1]]
    fits = all(size is not None and size in (1, full) for size, full in zip(mask[::-1], scores[::-1], strict=False))
    return fits and 1 <= len(mask) <= len(scores) and mask[-1] == scores[-1]


def _fuse(attention: Attention, masks: dict[tuple[ir.Value, Axis], ir.Value]) -> None:
    """Adds the operator. ONNX Runtime cancels the transposes around it against those that the model has."""
    add = Inserter(attention.softmax)
    queries = _side_by_side(add, attention.queries)
    inputs = [queries, _side_by_side(add, attention.keys), _side_by_side(add, attention.values)]
    if attention.mask is not None:  # The kernel wants a row for each query. Layers with one mask share those.
        key = (attention.mask, attention.queries.shape[1])
        if key not in masks or key[1] is None:
            kept = add.constant(numpy.array([1]))
            shape = add("Concat", kept, kept, add("Shape", queries, start=1, end=2), kept, axis=0)
            masks[key] = add("Expand", attention.mask, shape)
        inputs.append(masks[key])
    _, _, head_count, channels = attention.values.shape
    joined = add("Attention", *inputs, q_num_heads=head_count, kv_num_heads=head_count, scale=attention.scale)
    by_head = add("Reshape", joined, add.constant(numpy.array([0, 0, head_count, channels])))
    replace_value(attention.result, add("Transpose", by_head, perm=HEADS_LAST))


def _side_by_side(add: Inserter, heads: Heads) -> ir.Value:
    """Returns them as [batch, positions, all heads' channels], which is usually what the model cut them from."""
    batch, positions, head_count, channels = heads.shape
    assert isinstance(head_count, int) and isinstance(channels, int)
    width = head_count * channels
    transposing = made_by(heads.value, "Transpose")
    if transposing and positions is not None:
        moved = transposing.attributes["perm"].as_ints()
        cutting = made_by(transposing.inputs[0], "Reshape")
        whole = cutting and cutting.inputs[0]
        is_undone = [moved[axis] for axis in heads.order] == [0, 1, 2, 3]
        if is_undone and whole and axes_of(whole) == [batch, positions, width]:
            return whole
    return add("Reshape", add("Transpose", heads.value, perm=heads.order), add.constant(numpy.array([0, 0, width])))
