"""Finds out how an example is meant to be passed to a function."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from bench_runner.portable.arguments import Arguments

# Turns any example of one form into the arguments, and into what the function has no place for.
Passing = Callable[[Any], tuple[Arguments, Any]]


def as_one(example: Any) -> tuple[Arguments, Any]:
    return ((example,), {}), None


def _readings(example: Any, names: list[str]) -> Iterator[Passing]:
    """The likeliest first. A batch may also hold what only a loss needs."""
    if isinstance(example, Mapping):
        keys = list(example)
        yield lambda own: (((), dict(own)), None)
        if known := [key for key in keys if key in names]:
            yield lambda own: (((), {k: own[k] for k in known}), {k: own[k] for k in keys if k not in known})
        yield as_one
    elif isinstance(example, list | tuple):
        if len(example) == 2 and isinstance(example[0], tuple) and isinstance(example[1], dict):
            yield lambda own: ((own[0], own[1]), None)
        if hasattr(example, "_fields") and len(names) == 1:
            yield as_one
        yield lambda own: ((tuple(own), {}), None)
        # A list of like things is one argument, as a detector's images are. A batch's parts differ in their axes.
        if len({getattr(part, "ndim", None) for part in example}) == 1 and isinstance(example, list):
            yield as_one
        if len(names) == 1 and names[0] in ("batch", "inputs", "data"):
            yield as_one
        for count in range(len(example) - 1, 0, -1):
            yield lambda own, count=count: ((tuple(own[:count]), {}), tuple(own[count:]))  # type: ignore[misc]
    else:
        yield as_one


def passing_for(function: Callable[..., Any], example: Any) -> Passing:
    try:
        signature = inspect.signature(function)
    except ValueError:  # as for TorchScript
        return next(_readings(example, []))
    problems = []
    for split in _readings(example, list(signature.parameters)):
        (given, named), _ = split(example)
        try:
            signature.bind(*given, **named)
        except TypeError as error:
            problems.append(error)
        else:
            return split
    raise TypeError(
        f"The example does not fit {getattr(function, '__name__', 'the model')}({', '.join(signature.parameters)}): "
        f"{problems[0]}. Give a tuple of its arguments, or a dict of them by name."
    )
