"""The symbolic sizes of a captured graph: as Python text, and as the calls that compute them from the inputs."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import reduce
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter

from bench_runner.portable.shapes import ShapeRange

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Size = int | torch.SymInt
_ROUNDINGS = (functions.FloorToInt, functions.CeilToInt, functions.TruncToInt, sympy.floor, sympy.ceiling)
_FROM_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_FINEST = 2**10  # A product with a fraction that has a larger denominator may be rounded in floating point.
_OPERATORS: dict[Any, Callable[[Any, Any], Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    functions.Max: torch.sym_max,
    functions.Min: torch.sym_min,
    sympy.Max: torch.sym_max,
    sympy.Min: torch.sym_min,
    functions.Mod: operator.mod,
    functions.PythonMod: operator.mod,
    functions.IntTrueDiv: operator.truediv,
    functions.FloatTrueDiv: operator.truediv,
    functions.FloatPow: operator.pow,
}


class NotComputable(Exception):
    """A size that a runtime could round otherwise than Python, or that only the input's values give."""


def expression_of(size: Any) -> sympy.Expr:
    if isinstance(size, SYMBOLIC):
        return size.node.expr
    return sympy.sympify(size)


def same_size(first: Any, second: Any) -> bool:
    """Whether the two are equal for every input. `==` would compare them for the traced one."""
    return bool(expression_of(first) == expression_of(second))


def traced_size(size: Size) -> int:
    """The size in the call that was traced."""
    if isinstance(size, torch.SymInt):
        return int(size.node.hint)
    return size


def user_inputs(program: ExportedProgram) -> list[Node]:
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    specs = program.graph_signature.input_specs
    return [placeholders[spec.arg.name] for spec in specs if spec.kind == InputKind.USER_INPUT]


def shape_env_of(tensors: Iterable[Tensor]) -> ShapeEnv | None:
    """What holds the symbols of these fake tensors. None if their shapes are fixed."""
    sizes: list[int | torch.SymInt] = [size for x in tensors for size in x.shape]
    return next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)


@contextmanager
def without_guards(tensors: Iterable[Tensor]) -> Iterator[None]:
    """For finding the shapes of calls that hold at every size, whatever their fake kernels ask about strides."""
    shape_env = shape_env_of(tensors)
    with shape_env.suppress_guards() if shape_env else nullcontext():
        yield


def size_arguments(node: Node) -> list[Any]:
    """The symbolic sizes that stand in a node's arguments, where `InputSizes.inline` put them."""
    found: list[Any] = []
    map_aggregate((node.args, node.kwargs), found.append)
    return [value for value in found if isinstance(value, SYMBOLIC)]


class _Printer(PythonPrinter):
    """Writes what `ShapeRange` can evaluate."""

    def _print_ToFloat(self, expr: sympy.Expr) -> str:
        return f"(1.0*({self._print(expr.args[0])}))"

    def _print_Not(self, expr: sympy.Expr) -> str:
        return f"(not ({self._print(expr.args[0])}))"

    def _helper_sqrt(self, expr: sympy.Expr) -> str:
        return f"math.sqrt({self._print(expr)})"

    def _print_Symbol(self, expr: sympy.Symbol) -> str:
        return str(self.names[expr])

    names: dict[sympy.Symbol, str]


class InputSizes:
    """The dynamic axes of a graph's inputs, from which all of its other symbolic sizes follow."""

    def __init__(self, inputs: Sequence[Node], shapes: ShapeRange | None) -> None:
        self.shapes = shapes
        self.names: dict[sympy.Symbol, str] = {}
        self._inputs = inputs
        if shapes is None:
            return
        for node, axes in zip(inputs, shapes.axes, strict=True):
            for size, axis in zip(node.meta["val"].shape, axes, strict=True):
                if isinstance(axis, str) and expression_of(size).is_Symbol:
                    self.names.setdefault(expression_of(size), axis)

    def follows(self, size: Any) -> bool:
        """Whether the inputs' shapes settle the size, and their values play no part."""
        return bool(expression_of(size).free_symbols <= self.names.keys())

    def text(self, size: Any) -> str:
        """The size, or a condition on sizes, as a Python expression of the axes' names."""
        printer = _Printer()
        printer.names = self.names
        return str(printer.doprint(expression_of(size)))

    def axes(self, x: Tensor) -> tuple[int | str, ...]:
        """A tensor's shape, with an expression for each dynamic axis."""
        sizes = map(expression_of, x.shape)
        return tuple(int(size) if size.is_number else self.text(size) for size in sizes)

    def most(self, size: Size) -> int:
        """The size in the largest call of the range."""
        if self.shapes is None or isinstance(size, int):
            return int(size)
        bounds = self.shapes.bounds
        largest = {symbol: sympy.Integer(bounds[name][1]) for symbol, name in self.names.items()}
        return int(expression_of(size).xreplace(largest))

    def can_compute(self, size: Any) -> bool:
        if isinstance(size, int):
            return True
        if not self.follows(size):
            return False
        try:
            SizeCalls(Graph(), self._inputs, lambda node: node).value_of(expression_of(size))
        except NotComputable:
            return False
        return True

    def inline(self, graph: Graph) -> None:
        """Puts each size into the arguments of the calls that take it, so that calls depend on tensors alone.

        Assertions on the inputs' shapes go, since the graph's range has them as conditions.
        """
        sizes: dict[Node, Any] = {}
        from_values: set[Node] = set()
        for node in list(graph.nodes):
            if node.op != "call_function":
                continue
            if _reads_values(node) or (_is_scalar(node) and not from_values.isdisjoint(node.all_input_nodes)):
                from_values.add(node)
            elif node.target is torch.ops.aten._assert_scalar.default and self._is_about_shapes(node):
                graph.erase_node(node)
                continue
            if not sizes.keys().isdisjoint(node.all_input_nodes):
                node.args = map_arg(node.args, lambda source: sizes.get(source, source))
                node.kwargs = map_arg(node.kwargs, lambda source: sizes.get(source, source))
            if node in from_values:  # If tracing has equated it with a size, only the graph's assertion makes that so.
                continue
            value = node.meta.get("val")
            if isinstance(value, torch.SymInt | torch.SymFloat) and self.can_compute(value):
                sizes[node] = value if expression_of(value).free_symbols else _number(expression_of(value))
            elif node.target is torch.ops.aten.sym_size.int and isinstance(value, int):
                sizes[node] = value

    def source_of(self, symbol: sympy.Symbol, preferred: Sequence[Node]) -> Node:
        """A tensor that has the symbol as the size of an axis: one of the preferred ones, or else an input."""
        return _axis_with(symbol, [*preferred, *self._inputs])[0]

    def _is_about_shapes(self, assertion: Node) -> bool:
        condition = assertion.args[0]
        return isinstance(condition, Node) and self.follows(condition.meta["val"])


def _is_scalar(node: Node) -> bool:
    """Whether the node computes a Python number, or asserts something of one."""
    is_number = isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))
    return is_number or node.target is torch.ops.aten._assert_scalar.default


def _reads_values(node: Node) -> bool:
    """Whether the call gives a number from a tensor, or a tensor whose shape depends on values."""
    if node.target is operator.getitem:
        return _reads_values(node.all_input_nodes[0])
    if node.target is torch.ops.aten.index.Tensor:
        return any(index.meta["val"].dtype == torch.bool for index in node.all_input_nodes[1:])
    return bool(node.meta.get("unbacked_bindings")) or not _FROM_VALUES.isdisjoint(getattr(node.target, "tags", ()))


def _number(expression: sympy.Expr) -> int | float:
    if expression.is_Integer:
        return int(expression)
    return float(expression)


def _axis_with(symbol: sympy.Symbol, tensors: Iterable[Node]) -> tuple[Node, int]:
    for node in tensors:
        value = node.meta.get("val")
        if not isinstance(value, Tensor) or value.is_complex():
            continue
        for axis, size in enumerate(value.shape):
            if expression_of(size) == symbol:
                return node, axis
    raise NotComputable


class SizeCalls:
    """Adds to a new graph the calls that compute sizes, in whole numbers, from the shapes of its tensors."""

    def __init__(self, graph: Graph, tensors: Sequence[Node], copy_of: Callable[[Node], Node]) -> None:
        """`tensors` are nodes of the captured graph, and `copy_of` gives their copies in `graph`."""
        self._graph = graph
        self._tensors = tensors
        self._copy_of = copy_of
        self._made: dict[sympy.Expr, Any] = {}

    def copy(self, node: Node) -> Node:
        """Copies a call of the captured graph, after the calls that compute its sizes."""
        sizes = {expression: self.value_of(expression) for expression in map(expression_of, size_arguments(node))}
        copied = self._graph.node_copy(node, self._copy_of)
        copied.meta = {"val": node.meta.get("val")}

        def computed(value: Any) -> Any:
            return sizes[expression_of(value)] if isinstance(value, SYMBOLIC) else value

        if sizes:
            copied.args = map_aggregate(copied.args, computed)
            copied.kwargs = map_aggregate(copied.kwargs, computed)
        return copied

    def value_of(self, expression: sympy.Expr) -> Any:
        """A number, or the node that computes it."""
        if expression.is_Integer or expression.is_Float:
            return _number(expression)
        if expression not in self._made:
            self._made[expression] = self._compute(expression)
        return self._made[expression]

    def _compute(self, expression: sympy.Expr) -> Any:
        if expression.is_Symbol:
            node, axis = _axis_with(expression, self._tensors)
            size = self._graph.call_function(torch.ops.aten.sym_size.int, (self._copy_of(node), axis))
            size.meta["val"] = node.meta["val"].shape[axis]
            return size
        if isinstance(expression, functions.FloorDiv):
            return self._quotient(*expression.args)
        if isinstance(expression, _ROUNDINGS):
            return self._rounded(expression)
        if isinstance(expression, functions.ToFloat):
            return self._call(torch.sym_float, self.value_of(expression.args[0]))
        if isinstance(expression, sympy.Pow | functions.PowByNatural) and expression.args[1].is_Integer:
            base, exponent = expression.args
            if exponent > 0:
                return self._fold(operator.mul, [base] * int(exponent))
        if expression.func in _OPERATORS:
            return self._fold(_OPERATORS[expression.func], expression.args)
        raise NotComputable

    def _quotient(self, dividend: sympy.Expr, divisor: sympy.Expr) -> Any:
        """Python's `//`. ONNX rounds towards zero, so the remainder goes first wherever the signs may differ."""
        exact = self.value_of(dividend)
        if not (dividend.is_nonnegative and divisor.is_positive):
            exact = self._call(operator.sub, exact, self._call(operator.mod, exact, self.value_of(divisor)))
        return self._call(operator.floordiv, exact, self.value_of(divisor))

    def _rounded(self, expression: sympy.Expr) -> Any:
        """The floor or the ceiling of a fraction, without the floats in which a runtime could be one off."""
        numerator, denominator = _fraction(expression.args[0])
        if denominator == 1:
            return self.value_of(numerator)
        if isinstance(expression, functions.CeilToInt | sympy.ceiling):
            return self._call(operator.mul, self._quotient(-numerator, denominator), -1)
        if isinstance(expression, functions.TruncToInt) and not (numerator * denominator).is_nonnegative:
            upwards = self._call(operator.mul, self._quotient(-numerator, denominator), -1)
            downwards = self._quotient(numerator, denominator)
            return self._call(torch.sym_max, downwards, self._call(torch.sym_min, upwards, 0))
        return self._quotient(numerator, denominator)

    def _fold(self, function: Callable[[Any, Any], Any], operands: Sequence[sympy.Expr]) -> Any:
        values = list(map(self.value_of, operands))
        if function in (operator.add, operator.mul):
            values.sort(key=lambda value: not isinstance(value, Node))
        return reduce(lambda left, right: self._call(function, left, right), values)

    def _call(self, function: Callable[..., Any], *operands: Any) -> Any:
        if not any(isinstance(operand, Node) for operand in operands):
            return function(*operands)
        node = self._graph.call_function(function, operands)
        node.meta["val"] = function(*map_arg(operands, lambda source: source.meta["val"]))
        return node


def _fraction(expression: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    """A size in floating point as a quotient of whole numbers. It must be one that Python computes without error."""
    if isinstance(expression, functions.IntTrueDiv | functions.FloatTrueDiv):
        above, below = map(_exact_fraction, expression.args)
        return above[0] * below[1], above[1] * below[0]
    return _exact_fraction(expression)


def _exact_fraction(expression: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    if expression.is_Float:
        numerator, denominator = float(expression).as_integer_ratio()
        if denominator > _FINEST:
            raise NotComputable
        return sympy.Integer(numerator), sympy.Integer(denominator)
    if expression.is_integer:
        return expression, sympy.Integer(1)
    if isinstance(expression, functions.ToFloat):
        return _exact_fraction(expression.args[0])
    if isinstance(expression, functions.IntTrueDiv | functions.FloatTrueDiv):
        numerator, denominator = _fraction(expression)
        if denominator.is_Integer and int(denominator).bit_count() == 1:
            return numerator, denominator
    if expression.is_Mul or expression.is_Add:
        fractions = [_exact_fraction(term) for term in expression.args]
        denominator = math.prod(below for _, below in fractions)
        if expression.is_Mul:
            return math.prod(above for above, _ in fractions), denominator
        return sum(above * (denominator / below) for above, below in fractions), denominator
    raise NotComputable
