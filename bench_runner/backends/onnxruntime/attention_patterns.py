"""Finds the attention that an ONNX graph spells out as products and a softmax."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from bench_runner.backends.onnxruntime.graph_edits import constant_of, made_by, only_user

HEADS_LAST = (0, 2, 1, 3)  # between [batch, heads, positions, channels] and [batch, positions, heads, channels]
Axis = int | str | None  # a size, a dynamic one's name, or not known


@dataclass(frozen=True)
class Heads:
    """The queries, keys or values of all heads."""

    value: ir.Value
    order: tuple[int, ...]  # which of its axes are the batch, the positions, the heads and the channels

    @property
    def shape(self) -> list[Axis]:
        axes = axes_of(self.value)
        return [axes[axis] for axis in self.order]


@dataclass(frozen=True)
class Attention:
    softmax: ir.Node
    queries: Heads
    keys: Heads
    values: Heads
    scale: float
    mask: ir.Value | None  # that is added to the scores
    result: ir.Value


def attentions_in(graph: ir.Graph) -> Iterator[Attention]:
    """Yields each attention in the graph's order. The caller may replace one before it asks for the next."""
    for softmax in [node for node in graph if node.op_type == "Softmax"]:
        attention = _attention_at(softmax)
        if attention and _is_by_heads(attention):
            yield attention


def _is_by_heads(attention: Attention) -> bool:
    """Whether it is in fp32, with the four axes that a batch of heads has."""
    operands = (attention.queries, attention.keys, attention.values)
    return all(heads.value.dtype == ir.DataType.FLOAT and len(axes_of(heads.value)) == 4 for heads in operands)


def _attention_at(softmax: ir.Node) -> Attention | None:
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
    return Attention(
        softmax,
        queries=Heads(queries, HEADS_LAST),
        keys=_keys_in(transposed_keys),
        values=Heads(values, HEADS_LAST),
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
    if number is None or number.shape not in ((), (1,)) or not number.item():
        return value, 1.0
    if node.op_type == "Div":
        return node.inputs[0], 1 / number.item()
    return node.inputs[0], number.item()


def _keys_in(transposed: ir.Value) -> Heads:
    """The exporter transposes keys of dynamic sizes as a stack of matrices, with shapes that it takes from theirs."""
    unstacking = made_by(transposed, "Reshape")
    swap = unstacking and made_by(unstacking.inputs[0], "Transpose")
    stacking = swap and made_by(swap.inputs[0], "Reshape")
    if unstacking and swap and stacking and tuple(swap.attributes["perm"].as_ints()) == (0, 2, 1):
        keys = stacking.inputs[0]
        is_stacked = _shape_slices(stacking.inputs[1], keys) == [None, -2, -1]
        if keys and is_stacked and _shape_slices(unstacking.inputs[1], keys) == [0, -1, -2]:
            return Heads(keys, HEADS_LAST)
    return Heads(transposed, (0, 3, 1, 2))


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
    if start.item() <= -len(HEADS_LAST):
        return 0
    return int(start.item())


def axes_of(value: ir.Value) -> list[Axis]:
    return [size if isinstance(size, int) else size.value for size in value.shape or ()]
