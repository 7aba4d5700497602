"""Finds the range of shapes that a graph holds for, from all that tracing has assumed about its sizes."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from types import CodeType
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.utils._sympy.functions import Mod
from torch.utils._sympy.value_ranges import bound_sympy

from bench_runner.backends.graph.sizes import InputSizes, expression_of, shape_env_of, user_inputs
from bench_runner.portable.shapes import ShapeRange, Sizes

_LEAST_TRACED = 2  # Tracing takes every dynamic axis to be at least this long.
_MOST_TRIED = 40_000  # sizes, for one condition
_FUNCTIONS = {"__builtins__": {}, "math": math, "min": min, "max": max, "abs": abs, "round": round}


def holds(condition: str, sizes: Sizes) -> bool:
    try:
        return bool(eval(_compiled(condition), _FUNCTIONS, sizes))
    except ArithmeticError:
        return False


@lru_cache(maxsize=1024)
def _compiled(condition: str) -> CodeType:
    return compile(condition, "<shapes>", "eval")


def conditions_of(program: ExportedProgram, shapes: ShapeRange) -> list[str]:
    """Returns what the graph requires of the dynamic axes, as Python expressions of their names."""
    inputs = user_inputs(program)
    sizes = InputSizes(inputs, shapes)
    conditions = []
    for node, axes in zip(inputs, shapes.axes, strict=True):
        for size, axis in zip(node.meta["val"].shape, axes, strict=True):
            if isinstance(axis, str) and sizes.text(size) != axis:
                conditions.append(f"{axis} == {sizes.text(size)}")
    for guard in guards_of(program):
        if sizes.follows(guard) and _compares_strides(guard):
            conditions.append(_as_if_traced(sizes.text(guard), shapes))
        elif sizes.follows(guard):
            conditions.append(sizes.text(guard))
        elif not any(map(_is_of_values, guard.free_symbols)):  # Those are asserted in the graph itself.
            raise ValueError(f"The graph requires {guard}, which its inputs' shapes do not settle.")
    return list(dict.fromkeys(conditions))


def _compares_strides(guard: sympy.Basic) -> bool:
    """Whether the guard says that one product of sizes is no multiple of another, as sorting strides does."""
    return isinstance(guard, sympy.Ne) and guard.rhs == 0 and isinstance(guard.lhs, Mod) and guard.lhs.args[1].is_Mul


def _as_if_traced(condition: str, shapes: ShapeRange) -> str:
    """The condition with an axis of size 1 counted as 2, since tracing took that for granted."""
    return re.sub(rf"\b({'|'.join(shapes.bounds)})\b", rf"max(\1, {_LEAST_TRACED})", condition)


def _is_of_values(symbol: sympy.Symbol) -> bool:
    return symbol.name.startswith(("u", "zuf"))


def guards_of(program: ExportedProgram) -> Iterator[sympy.Basic]:
    """Yields all that the program's shape environment has assumed, in the symbols that are left."""
    shape_env = shape_env_of(node.meta["val"] for node in user_inputs(program))
    if shape_env is None:
        return
    guards = [guard.expr for guard in shape_env.guards]
    guards += [assertion.expr for listed in shape_env.deferred_runtime_asserts.values() for assertion in listed]
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        guards += [expression_of(source.meta["val"]) for source in node.all_input_nodes]
    for symbol, bounds in shape_env.var_to_range.items():
        if not bounds.is_int or _is_of_values(symbol):
            continue
        if bounds.lower > _LEAST_TRACED:
            guards.append(sympy.Ge(symbol, bounds.lower))
        if isinstance(bounds.upper, sympy.Integer):
            guards.append(sympy.Le(symbol, bounds.upper))
    for guard in dict.fromkeys(guards):
        for clause in sympy.And.make_args(shape_env.replace(guard)):
            if clause is not sympy.true and not _follows_from_bounds(clause, shape_env.var_to_range):
                yield clause


def _follows_from_bounds(guard: sympy.Basic, bounds: dict[Any, Any]) -> bool:
    """Whether the guard only says that a size is not some number, which the bounds of its symbols rule out."""
    if not isinstance(guard, sympy.Ne) or not guard.rhs.is_Integer or not guard.free_symbols <= bounds.keys():
        return False
    return guard.rhs not in bound_sympy(guard.lhs, bounds)


def narrowed(shapes: ShapeRange, conditions: Iterable[str]) -> ShapeRange | None:
    """Returns the part of a range where the conditions hold, with bounds in their stead where bounds can say it.

    None if nothing is left.
    """
    left = []
    for condition in sorted(conditions, key=lambda condition: len(_names_in(condition, shapes))):
        names = _names_in(condition, shapes)
        if len(names) == 1:
            bounds = _tightened(condition, names[0], *shapes.bounds[names[0]])
            if bounds is None:
                return None
            shapes = shapes.with_bounds(names[0], *bounds)
        left.append(condition)
    left = [condition for condition in left if not _always_holds(condition, shapes)]
    return replace(shapes, conditions=tuple(dict.fromkeys([*shapes.conditions, *left])))


def _names_in(condition: str, shapes: ShapeRange) -> list[str]:
    return [name for name in _compiled(condition).co_names if name in shapes.bounds]


def _tightened(condition: str, name: str, least: int, most: int) -> tuple[int, int] | None:
    """The first and the last size at which a condition on one axis holds."""
    plain = _plain_bounds(condition, name)
    if plain:
        least = max(least, plain[0])
        most = int(min(most, plain[1]))
        return (least, most) if least <= most else None

    def first_of(sizes: range) -> int | None:
        found = next((size for size in sizes[:_MOST_TRIED] if holds(condition, {name: size})), None)
        if found is None and len(sizes) > _MOST_TRIED:
            return sizes[_MOST_TRIED]
        return found

    first = first_of(range(least, most + 1))
    last = first_of(range(most, least - 1, -1))
    if first is None or last is None or first > last:
        return None
    return first, last


def _plain_bounds(condition: str, name: str) -> tuple[int, float] | None:
    """The bounds that a condition such as `size_1 <= 512` states."""
    left, _, rest = condition.partition(" ")
    relation, _, right = rest.partition(" ")
    if left != name or not right.isdecimal():
        return None
    size = int(right)
    bounds = {
        "==": (size, size),
        ">=": (size, math.inf),
        ">": (size + 1, math.inf),
        "<=": (0, size),
        "<": (0, size - 1),
    }
    return bounds.get(relation)


def _always_holds(condition: str, shapes: ShapeRange) -> bool:
    names = _names_in(condition, shapes)
    if len(names) == 1 and _plain_bounds(condition, names[0]):
        return True
    axes = [range(least, most + 1) for least, most in map(shapes.bounds.__getitem__, names)]
    if math.prod(map(len, axes)) > _MOST_TRIED:
        return False
    return all(holds(condition, dict(zip(names, sizes, strict=True))) for sizes in itertools.product(*axes))
