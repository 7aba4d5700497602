"""Finds out how an example is meant to be passed to a function."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from bench_runner.portable.arguments import Arguments

# Splits any example of one form into a call's arguments, and the rest that the function has no parameter for.
Passing = Callable[[Any], tuple[Arguments, Any]]


def passing_for(function: Callable[..., Any], example: Any) -> Passing:
    """The likeliest way to pass the example that the function's signature accepts."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # as for TorchScript
        return next(_candidates(example, []))
    problems = []
    for passing in _candidates(example, list(signature.parameters)):
        (args, kwargs), _ = passing(example)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            problems.append(error)
        else:
            return passing
    raise TypeError(
        f"The example does not fit {getattr(function, '__name__', 'the model')}({', '.join(signature.parameters)}): "
        f"{problems[0]}. Give a tuple of its arguments, or a dict of them by name."
    )


def _candidates(example: Any, parameters: list[str]) -> Iterator[Passing]:
    """Yields the ways to pass an example, the likeliest first. A batch may also hold what only a loss needs."""
    if isinstance(example, Mapping):
        yield _as_keywords
        accepted = [key for key in example if key in parameters]
        if accepted:
            yield partial(_as_some_keywords, accepted, [key for key in example if key not in accepted])
        yield as_single_argument
    elif isinstance(example, list | tuple):
        if len(example) == 2 and isinstance(example[0], tuple) and isinstance(example[1], dict):
            yield _as_args_and_kwargs
        if hasattr(example, "_fields") and len(parameters) == 1:
            yield as_single_argument
        yield _as_positional
        # A list of like things is one argument, as a detector's images are. A batch's parts differ in their axes.
        if isinstance(example, list) and len({getattr(part, "ndim", None) for part in example}) == 1:
            yield as_single_argument
        if len(parameters) == 1 and parameters[0] in ("batch", "inputs", "data"):
            yield as_single_argument
        for count in range(len(example) - 1, 0, -1):
            yield partial(_as_first_positional, count)
    else:
        yield as_single_argument


def as_single_argument(example: Any) -> tuple[Arguments, Any]:
    return ((example,), {}), None


def _as_keywords(example: Any) -> tuple[Arguments, Any]:
    return ((), dict(example)), None


def _as_some_keywords(accepted: list[str], others: list[str], example: Any) -> tuple[Arguments, Any]:
    kwargs = {key: example[key] for key in accepted}
    rest = {key: example[key] for key in others}
    return ((), kwargs), rest


def _as_args_and_kwargs(example: Any) -> tuple[Arguments, Any]:
    return (example[0], example[1]), None


def _as_positional(example: Any) -> tuple[Arguments, Any]:
    return (tuple(example), {}), None


def _as_first_positional(count: int, example: Any) -> tuple[Arguments, Any]:
    return (tuple(example[:count]), {}), tuple(example[count:])
