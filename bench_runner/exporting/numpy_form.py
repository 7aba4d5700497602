"""The code of `load(framework="numpy")`, which imports no torch, and the packages that it needs."""

import ast
import inspect
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from bench_runner.exporting import layout, pickling, support
from bench_runner.exporting.finishing import write_requirements
from bench_runner.exporting.members import Member
from bench_runner.exporting.ranges import read_ranges
from bench_runner.portable import needs
from bench_runner.portable.binding import Binding
from bench_runner.portable.calling import Argument
from bench_runner.portable.numpy_calling import Array, Key
from bench_runner.portable.shapes import ShapeRange

_RUNTIME_MODULE = re.compile(r"\b(in_[a-z_]+)\.\w")  # imported once the releases are checked
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class _NeedsTorch(Exception):
    """There is no NumPy form. The message says why."""


def hand_over(folder: Path, members: Sequence[Member], binding: Binding) -> list[str]:
    """Returns the body of the function that loads the NumPy form, or that says why there is none.

    If there is one, it also writes its file of requirements.
    """
    member = members[0]
    recipe = member.recipe
    try:
        if len(members) > 1:
            raise _NeedsTorch("its models are joined in PyTorch")
        if recipe.numpy_code is None:
            raise _NeedsTorch("that needs the whole model in ONNX Runtime or OpenVINO, on a CPU")
        if member.may_overflow:
            raise _NeedsTorch("a call that overflows in fp16 must fall back to PyTorch")
        keywords = _keywords(member, binding, read_ranges(folder))
    except _NeedsTorch as reason:
        return [f"raise status.Unsupported({f'This export has no NumPy form, since {reason}. Use load().'!r})"]

    runtimes = sorted(set(_RUNTIME_MODULE.findall("\n".join(recipe.numpy_code))))
    least = _releases(recipe.least)
    exactly = _releases(recipe.exactly)
    write_requirements(folder / layout.NUMPY_REQUIREMENTS, _releases(["numpy"]) | least | exactly)
    return [
        f"needs.packages(least={least}, exactly={exactly}, listed_in={layout.NUMPY_REQUIREMENTS!r})",
        "weights_file.check(HERE)",
        f"folder = HERE / {member.folder!r}",
        "with usage_statistics.switched_off():",
        f"    from {support.package_name()} import {', '.join(runtimes)}\n",
        *(f"    {line}" for line in recipe.numpy_code),
        "return numpy_calling.NumpyModel(",
        "    model,",
        *(f"    {keyword}={code}," for keyword, code in keywords.items()),
        ")",
    ]


def _releases(modules: Iterable[str]) -> dict[str, str | None]:
    packages = (pickling.package_of(module) or module for module in modules)
    return {package: needs.release_of(package) for package in packages}


def _keywords(member: Member, binding: Binding, ranges: Sequence[ShapeRange]) -> dict[str, str]:
    """Returns the code of each keyword of `NumpyModel`."""
    form, signature, implied = binding
    arrays = [_array(place, argument, member.splits_batches) for place, argument in enumerate(member.arguments)]
    parameters = signature.parameters.values()
    positional = [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL]
    args, kwargs = form.filled([torch.tensor(array.place) for array in arrays])
    keys: list[Key] = [*positional, *range(len(positional), len(args))]
    arguments = dict(zip(keys, args, strict=False)) | kwargs

    defaults = {parameter.name: parameter.default for parameter in parameters if _is_literal(parameter.default)}
    plain = {name: value for name, value in arguments.items() if _is_literal(value)}
    implied = {name: value for name, value in defaults.items() if name in plain and value == plain[name]} | implied
    measured = ShapeRange(tuple(tuple(argument.measured) for argument in member.arguments))
    return {
        "arguments": "\n".join(["{", *(f"        {pair}," for pair in _pairs_as_code(arguments, arrays)), "    }"]),
        "shapes": f"[{', '.join(f'shapes.{shapes!r}' for shapes in ranges or [measured])}]",
        "positional": repr(positional),
        "implied": _as_code(implied, arrays),
        "defaults": repr({name: value for name, value in defaults.items() if name not in arguments}),
    }


def _array(place: int, argument: Argument, splits_batches: bool) -> Array:
    batch_axis = None
    if splits_batches and "batch" in argument.axes:
        batch_axis = argument.axes.index("batch")
    return Array(place, argument.name, str(argument.dtype).removeprefix("torch."), batch_axis, argument.calibrated)


def _as_code(value: Any, arrays: Sequence[Array]) -> str:
    """Returns an argument as code. Each of its tensors holds its place among the `arrays`.

    Raises _NeedsTorch if it has an object that only a pickle can give.
    """
    if isinstance(value, torch.Tensor):
        return f"numpy_calling.{arrays[int(value)]!r}"
    if _is_literal(value):
        return repr(value)
    if isinstance(value, dict):
        return "{" + ", ".join(_pairs_as_code(value, arrays)) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_as_code(member, arrays) for member in value)}]"
    raise _NeedsTorch(f"the model takes a {type(value).__name__}")


def _pairs_as_code(members: dict[Any, Any], arrays: Sequence[Array]) -> list[str]:
    return [f"{_as_code(key, ())}: {_as_code(member, arrays)}" for key, member in members.items()]


def _is_literal(value: Any) -> bool:
    try:
        return value is not ... and bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError):
        return False
