"""Turns the attention that an ONNX graph spells out into one operator, which ONNX Runtime runs faster on a CPU.

That kernel reads the heads where they lie, and adds the mask without a pass of its own. ONNX Runtime's own fusions know
only the forms of the older exporter.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy
import onnx
import onnx_ir as ir

from bench_runner.backends.onnxruntime.graph_edits import (
    Inserter,
    constant_of,
    made_by,
    only_user,
    replace_value,
    tidy,
)

_OPSET = 23  # the first with Attention
_LEAST_OPSET = 20  # From it on, only GroupNormalization has changed its meaning.
_HEADS_LAST = (0, 2, 1, 3)  # between [batch, heads, positions, channels] and [batch, positions, heads, channels]
Axis = int | str | None  # a size, a dynamic one's name, or not known


@dataclass(frozen=True)
class _Heads:
    """The queries, keys or values of all heads."""

    value: ir.Value
    order: tuple[int, ...]  # which of its axes are the batch, the positions, the heads and the channels

    @property
    def shape(self) -> list[Axis]:
        axes = _axes_of(self.value)
        return [axes[axis] for axis in self.order]


@dataclass(frozen=True)
class _Attention:
    softmax: ir.Node
    queries: _Heads
    keys: _Heads
    values: _Heads
    scale: float
    mask: ir.Value | None  # that is added to the scores
    result: ir.Value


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
    count = 0
    for softmax in [node for node in graph if node.op_type == "Softmax"]:
        attention = _attention_at(softmax)
        if attention and _suits_the_kernel(attention):
            _fuse(attention, masks)
            count += 1
    if not count:
        return file
    graph.opset_imports[""] = max(opset, _OPSET)
    tidy(model)
    unfinished = file.with_suffix(f".{os.getpid()}")  # Another process may be about to read the same graph.
    onnx.save(ir.to_proto(model), unfinished, format="protobuf")
    return unfinished.rename(fused)


def _attention_at(softmax: ir.Node) -> _Attention | None:
    """Returns the attention `softmax(scale * queries @ keys + mask) @ values`, if the node is part of one."""
    (weights,) = softmax.outputs
    weighing = only_user(weights, "MatMul")
    if weighing is None or weighing.inputs[0] is not weights or softmax.attributes.get_int("axis", -1) not in (-1, 3):
        return None
    scores = softmax.inputs[0]
    mask = None
    masking = made_by(scores, "Add")
    if masking:
        scores, mask = masking.inputs
    scores, scale = _unscaled(scores)
    scoring = made_by(scores, "MatMul")
    if scoring is None:
        return None
    queries, query_scale = _unscaled(scoring.inputs[0])
    transposed_keys, key_scale = _unscaled(scoring.inputs[1])
    values = weighing.inputs[1]
    if queries is None or transposed_keys is None or values is None:
        return None
    return _Attention(
        softmax,
        queries=_Heads(queries, _HEADS_LAST),
        keys=_keys_in(transposed_keys),
        values=_Heads(values, _HEADS_LAST),
        scale=scale * query_scale * key_scale,
        mask=mask,
        result=weighing.outputs[0],
    )


def _unscaled(value: ir.Value | None) -> tuple[ir.Value | None, float]:
    """Returns a value from before it was multiplied or divided by a number, and the factor."""
    node = made_by(value, "Mul") or made_by(value, "Div")
    if node is None:
        return value, 1.0
    number = constant_of(node.inputs[1])
    if number is None or number.ndim or not number:
        return value, 1.0
    if node.op_type == "Div":
        return node.inputs[0], 1 / float(number)
    return node.inputs[0], float(number)


def _keys_in(transposed: ir.Value) -> _Heads:
    """The exporter transposes keys of dynamic sizes as a stack of matrices, with shapes that it takes from theirs."""
    unstacking = made_by(transposed, "Reshape")
    swap = unstacking and made_by(unstacking.inputs[0], "Transpose")
    stacking = swap and made_by(swap.inputs[0], "Reshape")
    if unstacking and swap and stacking and tuple(swap.attributes["perm"].as_ints()) == (0, 2, 1):
        keys = stacking.inputs[0]
        is_stacked = _shape_slices(stacking.inputs[1], keys) == [None, -2, -1]
        if keys and is_stacked and _shape_slices(unstacking.inputs[1], keys) == [0, -1, -2]:
            return _Heads(keys, _HEADS_LAST)
    return _Heads(transposed, (0, 3, 1, 2))


def _shape_slices(shape: ir.Value | None, source: ir.Value | None) -> list[int | None]:
    """Returns where each piece of a joined shape starts in the source's shape. None for a piece from elsewhere."""
    joining = made_by(shape, "Concat")
    if joining is None:
        return []
    return [_start_of_slice(piece, source) for piece in joining.inputs]


def _start_of_slice(piece: ir.Value | None, source: ir.Value | None) -> int | None:
    slicing = made_by(piece, "Slice")
    if slicing is None:
        return None
    whole = made_by(slicing.inputs[0], "Shape")
    start = constant_of(slicing.inputs[1])
    if whole is None or whole.inputs[0] is not source or start is None:
        return None
    if start.item() <= -len(_HEADS_LAST):
        return 0
    return int(start.item())


def _axes_of(value: ir.Value) -> list[Axis]:
    return [size if isinstance(size, int) else size.value for size in value.shape or ()]


def _suits_the_kernel(attention: _Attention) -> bool:
    """The kernel takes fp32 with a fixed number of heads, and broadcasts nothing but the mask."""
    operands = (attention.queries, attention.keys, attention.values)
    if attention.scale <= 0 or attention.queries.value.dtype != ir.DataType.FLOAT:
        return False
    if any(len(_axes_of(heads.value)) != len(_HEADS_LAST) for heads in operands):
        return False
    batch, query_count, head_count, _ = attention.queries.shape
    for heads in operands:
        items, _, number, channels = heads.shape
        if items is None or (items, number) != (batch, head_count) or {type(number), type(channels)} != {int}:
            return False
    if attention.mask is None:
        return True
    mask = _axes_of(attention.mask)
    scores = [batch, head_count, query_count, attention.keys.shape[1]]
    fits = all(size is not None and size in (1, full) for size, full in zip(mask[::-1], scores[::-1], strict=False))
    return fits and 1 <= len(mask) <= len(scores) and mask[-1] == scores[-1]


def _fuse(attention: _Attention, masks: dict[tuple[ir.Value, Axis], ir.Value]) -> None:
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
    replace_value(attention.result, add("Transpose", by_head, perm=_HEADS_LAST))


def _side_by_side(add: Inserter, heads: _Heads) -> ir.Value:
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
        if is_undone and whole and _axes_of(whole) == [batch, positions, width]:
            return whole
    return add("Reshape", add("Transpose", heads.value, perm=heads.order), add.constant(numpy.array([0, 0, width])))
