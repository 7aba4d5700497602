"""Writes the Python functions' keyword arguments as overrides."""

import math
from collections.abc import Iterator, Mapping
from numbers import Integral, Real
from os import PathLike
from typing import Any

from bench_runner.config.compose.overrides import quoted
from bench_runner.config.keys import is_free_form
from bench_runner.core.errors import UsageError


def as_overrides(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """A list or a range is swept, a tuple is one value, and a dict holds the keys of a section."""
    for name, value in settings.items():
        key = prefix + name
        if isinstance(value, Mapping):
            yield from as_overrides(value, f"{key}.")
            continue
        values = list(value) if isinstance(value, list | range) else [value]
        if not values:
            raise UsageError(f"{key} has no values.")
        adds = "++" if is_free_form(key.rpartition(".")[0]) else ""
        yield f"{adds}{key}=" + (
            spell(values[0], key) if len(values) == 1 else f"choice({','.join(spell(v, key) for v in values)})"
        )


def spell(value: Any, key: str) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, Integral):
        return str(int(value))
    if isinstance(value, Real) and math.isfinite(value):
        return repr(float(value))
    if isinstance(value, str | PathLike):
        return quoted(str(value))
    if isinstance(value, tuple | list):
        return f"[{','.join(spell(item, key) for item in value)}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{spell(item, key)}" for name, item in value.items()) + "}"
    raise UsageError(f"{key} cannot be {value!r}. Give numbers, text or paths, or lists, tuples or dicts of them.")
