"""Adds assertions to a captured graph, where a runtime or a compiler would go on with a value that PyTorch refuses."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from bench_runner.backends.graph.calls import arguments, call, name_of
from bench_runner.backends.graph.positions import is_within
from bench_runner.backends.graph.sizes import Size, same_size, user_inputs, without_guards
from bench_runner.portable.whole_call import Test

aten = torch.ops.aten
# The operators that take an input, an axis and an index.
_ALONG_AN_AXIS = ("index_select", "gather", "scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy")
_TAKES_INDICES = (*_ALONG_AN_AXIS, "embedding", "embedding_bag", "index", "index_put", "index_fill", "take", "one_hot")
_NEEDS_POSITIVE = ("sqrt", "rsqrt", "reciprocal", "log", "log2", "log10", "log1p", "pow")
_OVERFLOWS = ("exp", "expm1", "sinh", "cosh", "acos", "asin", "acosh", "atanh", "logit")
# These are how a model deals with a NaN or an infinity that it expects.
_MENDS = ("where", "masked_fill", "nan_to_num", "isfinite", "isnan", "isinf", "clamp", "clamp_min", "softmax")
_REDUCES = ("softmax", "log_softmax", "logsumexp", "amax", "amin", "max", "min")
_NEVER_NEGATIVE = ("abs", "square", "relu", "exp", "sigmoid", "softmax", "softplus", "linalg_vector_norm", "var", "std")
_KEEPS_SIGN = ("sum", "mean", "sqrt", "rsqrt", "amax", "view", "reshape", "expand", "unsqueeze", "_to_copy", "clone")


def is_guard(node: Node) -> bool:
    """Whether the node is an assertion, or its test for NaN, which is not left to a runtime."""
    if node.target is aten._assert_async.msg:
        return True
    return [user.target for user in node.users] == [aten._assert_async.msg] and _test_for_nan(node) is not None


def condition_of(assertion: Node) -> tuple[Node, Test, str]:
    """The scalar that an assertion is about, the test that it must pass, and the message."""
    condition, message = arguments(assertion)
    test = _test_for_nan(condition) if is_guard(condition) else None
    if test:
        return condition.all_input_nodes[0], test, message
    return condition, "true", message


def _test_for_nan(node: Node) -> Test | None:
    if node.target is aten.isfinite.default:
        return "finite"
    if node.target is aten.eq.Tensor and node.args[0] is node.args[1]:
        return "number"
    return None


def kind_of_values(example: Tensor) -> str:
    """What an input's guard lets through, as its example shows: "anything", "infinities" or "numbers"."""
    if not example.is_floating_point() or example.layout != torch.strided or example.isnan().any():
        return "anything"
    if example.isfinite().all() and example.any():
        return "numbers"
    return "infinities"  # It may be an attention mask.


def _following(graph: Graph, sources: Iterable[Node], through_shapes: bool) -> set[Node]:
    """The nodes whose values depend on the values of those, or perhaps only on their shapes."""
    found = set(sources)
    for node in graph.nodes:
        reads_shape = name_of(node) in ("sym_size", "sym_numel") and _is_traced(node.meta["val"])
        if not found.isdisjoint(node.all_input_nodes) and (through_shapes or not reads_shape):
            found.add(node)
    return found


def _is_traced(size: Size) -> bool:
    """Whether the size follows from the inputs' shapes, and not from their values."""
    return isinstance(size, int) or size.node.hint is not None


def add_guards(program: ExportedProgram, example: Sequence[Tensor]) -> None:
    signature = program.graph_signature
    graph = program.graph
    placeholders = {node.name: node for node in graph.find_nodes(op="placeholder")}
    inputs = user_inputs(program)
    written = set(signature.buffers_to_mutate.values())
    state = [placeholders[spec.arg.name] for spec in signature.input_specs if spec.target in written]
    variable = _following(graph, inputs + state, through_shapes=True)
    held = {**program.state_dict, **program.constants}
    constants = {
        placeholders[spec.arg.name]: held[spec.target] for spec in signature.input_specs if spec.target in held
    }
    constants = {node: value for node, value in constants.items() if node not in variable}
    with without_guards(node.meta["val"] for node in inputs):
        _guard_indices(graph, variable, constants)
        _guard_numbers(
            graph, dict(zip(inputs, example, strict=True)), _following(graph, inputs + state, through_shapes=False)
        )
    program.graph_module.recompile()


def _guard_indices(graph: Graph, variable: set[Node], constants: dict[Node, Tensor]) -> None:
    """Each index that follows from the input is asserted to be in range, and clamped, so that no read goes astray."""
    for node in list(graph.nodes):
        for index, size, may_be_negative in indices_of(node):
            is_dynamic = isinstance(size, torch.SymInt)
            if not _is_traced(size):  # A call whose shape follows from values stays in torch.
                continue
            if index.meta["val"].dtype not in (torch.int64, torch.int32):
                continue
            if (index in variable or is_dynamic) and not is_within(index, size, constants):
                with graph.inserting_before(node):
                    node.replace_input_with(index, _clamped(node, index, size, may_be_negative))


def _clamped(node: Node, index: Node, size: Any, may_be_negative: bool) -> Node:
    message = f"An index of {name_of(node)} is out of range"
    least: int | Node
    most: int | Node
    if isinstance(size, int):
        least = -size
        most = size - 1
        message += f" for a size of {size}"
    else:
        size = _size_in(node, size)
        least = call(node, operator.mul, size, -1)
        most = call(node, operator.sub, size, 1)
    if not may_be_negative:
        least = 0
    clamped = call(node, aten.clamp.default, index, least, most)
    _require(call(node, aten.all.default, call(node, aten.eq.Tensor, clamped, index)), f"{message}.")
    return clamped


def _size_in(node: Node, size: torch.SymInt) -> Node:
    """The node for the symbolic size that a call's index must be below."""
    first = arguments(node)[0]
    if name_of(node) == "one_hot":
        return node.all_input_nodes[1]
    if name_of(node) == "take":
        return call(node, aten.sym_numel.default, first)
    axis = next(axis for axis, other in enumerate(first.meta["val"].shape) if same_size(other, size))
    return call(node, aten.sym_size.int, first, axis)


def indices_of(node: Node) -> Iterator[tuple[Node, Any, bool]]:
    """Each index that a call takes, with the size of its axis, and whether PyTorch lets it count from the end."""
    name = name_of(node)
    if name not in _TAKES_INDICES:
        return
    first, second, *rest = arguments(node)
    shape = first.meta["val"].shape or (1,)
    if name in ("embedding", "embedding_bag"):
        yield second, shape[0], False
    elif name == "one_hot":
        if isinstance(second, Node):
            yield first, second.meta["val"], False
        elif not same_size(second, -1):
            yield first, second, False
    elif name == "take":
        yield second, first.meta["val"].numel(), True
    elif name in ("index", "index_put"):
        axis = 0
        for index in second:
            is_mask = index is not None and index.meta["val"].dtype == torch.bool
            if index is not None and not is_mask:
                yield index, shape[axis], True
            axis += index.meta["val"].dim() if is_mask else 1
    else:
        yield rest[0], shape[second], name == "index_fill"


def _guard_numbers(graph: Graph, inputs: dict[Node, Tensor], variable: set[Node]) -> None:
    """A runtime's ReLU, pooling and softmax turn NaN into a number. So what may be one is asserted to be finite.

    `inputs` have their examples. `variable` are the nodes that follow from them.
    """
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    for node, example in inputs.items():
        allowed = kind_of_values(example)
        if allowed != "anything" and node.users:
            with graph.inserting_before(first_call):
                _require_numbers(node, "The input", allows_infinity=allowed == "infinities")
    for node in list(graph.nodes):
        is_expected = all(user.op == "output" or name_of(user) in _MENDS for user in node.users)
        if node in variable and _holds_floats(node) and not is_expected and _may_leave_the_numbers(node, variable):
            with graph.inserting_before(node.next):
                _require_numbers(node, f"The result of {name_of(node)}")
        elif _fills_with_infinity(node) and any(user.op != "output" for user in node.users):
            with graph.inserting_before(node):
                _require_something_left(node, variable)


def _holds_floats(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.is_floating_point() and value.layout == torch.strided


def _may_leave_the_numbers(node: Node, variable: set[Node]) -> bool:
    """Whether the call may turn finite numbers into NaN or infinity."""
    name = name_of(node)
    if name == "div":
        return node.args[1] in variable and not _is_positive(node.args[1])
    if name == "pow":
        exponent = node.args[1]
        if isinstance(exponent, int | float) and exponent >= 0 and exponent % 1 == 0:
            return False
    if name == "sqrt":
        return not _is_never_negative(node.args[0])
    return name in _OVERFLOWS or (name in _NEEDS_POSITIVE and not _is_positive(node.args[0]))


def _is_positive(value: object) -> bool:
    """True only where the graph plainly shows it, as in `variance + eps`."""
    if not isinstance(value, Node):
        return isinstance(value, int | float) and value > 0
    if isinstance(value.meta.get("val"), torch.SymInt):
        return bool(value.meta["val"].node.expr.is_positive)
    name = name_of(value)
    if name in ("clamp", "clamp_min"):
        return _is_positive(arguments(value)[1])
    if name == "add":
        return all(map(_is_never_negative, value.args[:2])) and any(map(_is_positive, value.args[:2]))
    return name in _KEEPS_SIGN and _is_positive(value.args[0])


def _is_never_negative(value: object) -> bool:
    if not isinstance(value, Node):
        return isinstance(value, int | float) and value >= 0
    name = name_of(value)
    is_square = (name == "pow" and value.args[1] == 2) or (name == "mul" and value.args[0] is value.args[1])
    if is_square or name in _NEVER_NEGATIVE:
        return True
    return _is_never_negative(value.args[0]) if name in _KEEPS_SIGN else _is_positive(value)


def _require_numbers(node: Node, what: str, allows_infinity: bool = False) -> None:
    """Asserts that a tensor holds no NaN or infinity. The runtime adds the values up, and torch looks at the sum."""
    total = call(node, aten.sum.default, node, dtype=torch.float32)
    is_sound = call(node, aten.eq.Tensor, total, total) if allows_infinity else call(node, aten.isfinite.default, total)
    _require(is_sound, f"{what} holds NaN or infinity, which the runtime treats otherwise than PyTorch does.")


def _is_infinite(value: object) -> bool:
    """Whether it is an infinite number, or a tensor that was filled with one."""
    if isinstance(value, Node):
        return name_of(value) in ("scalar_tensor", "full", "full_like") and any(map(_is_infinite, value.args))
    return isinstance(value, float) and math.isinf(value)


def _fills_with_infinity(node: Node) -> bool:
    return name_of(node) in ("masked_fill", "where") and any(map(_is_infinite, node.args[1:]))


def _require_something_left(node: Node, variable: set[Node]) -> None:
    """Asserts that a mask leaves a number in each row.

    The softmax or the maximum of nothing but infinities is no number in PyTorch, and is one in a runtime.
    """
    mask = node.args[1] if name_of(node) == "masked_fill" else node.args[0]
    if not isinstance(mask, Node) or mask not in variable:
        return
    shape = mask.meta["val"].shape
    rank = node.meta["val"].dim()
    axes = [axis - len(shape) for axis, size in enumerate(shape) if not same_size(size, 1)][-1:]
    for user in node.users:
        if name_of(user) in _REDUCES and len(user.args) > 1:
            axes = [axis % rank - rank for axis in tree_leaves(user.args[1]) if rank - axis % rank <= len(shape)]
    is_kept = mask
    if name_of(node) == "masked_fill" or _is_infinite(node.args[1]):
        is_kept = call(node, aten.logical_not.default, mask)
    for axis in axes:
        is_kept = call(node, aten.any.dim, is_kept, axis, True)
    _require(call(node, aten.all.default, is_kept), "A mask leaves nothing but infinities in a row.")


def _require(condition: Node, message: str) -> None:
    node = condition.graph.call_function(aten._assert_async.msg, (condition, message))
    node.meta = {key: value for key, value in condition.meta.items() if key != "tensor_meta"} | {"val": None}
