"""Writes the Python functions' keyword arguments as overrides."""

import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral, Real
from os import PathLike
from typing import Any

from bench_runner.config.compose.overrides import quoted
from bench_runner.config.keys import is_free_form
from bench_runner.core.errors import UsageError
from bench_runner.core.limits import MAX_EXPERIMENTS


def as_overrides(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yields an override for each key. A list or a range is swept, a tuple is one value, and a dict is a section."""
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            yield from as_overrides(value, f"{key}.")
            continue
        values = value if isinstance(value, list | range) else [value]
        text = _spell_sweep(values, key)
        section = key.rpartition(".")[0]
        if is_free_form(section):
            yield f"++{key}={text}"
        else:
            yield f"{key}={text}"


def _spell_sweep(values: Sequence[Any], key: str) -> str:
    if not values:
        raise UsageError(f"{key} has no values.")
    if values[MAX_EXPERIMENTS:]:  # A range may be too long even for `len`.
        raise UsageError(f"{key} has more values than the limit of {MAX_EXPERIMENTS:,} points. Sweep fewer.")
    if len(values) == 1:
        return spell(values[0], key)
    return f"choice({','.join(spell(value, key) for value in values)})"


def spell(value: Any, key: str) -> str:
    """Returns one value in Hydra's grammar. `key` is for the error about a value that it cannot hold."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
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
