"""The columns of swept keys, such as `model.kwargs.width`. Their values come from each row's config."""

import json
from collections.abc import Collection
from functools import cache
from typing import Any

from bench_runner.core import tree
from bench_runner.core.columns import Column, Figures, Kind, added_columns, joined
from bench_runner.core.limits import MAX_WHOLE
from bench_runner.core.tree import Tree

_KINDS: dict[type, Kind] = {bool: "bool", int: "int", float: "float"}


def value_in(plain: Tree, key: str) -> Any:
    """A Hydra model's own keys also go by the names that they have in its project."""
    if plain["model"]["source"] == "hydra":
        own = "model.contents." + key.removeprefix("model.").removeprefix("kwargs.")
        key = own if key.startswith("model.") and tree.has(plain, own) else key
    return tree.get(plain, key)


def extra_columns(rows: Collection[Figures]) -> dict[str, Column]:
    """All that a table of these rows has beyond the standard ones."""
    values = ((key, value_in(row["config"], key)) for row in rows for key in row["config"].get("swept") or ())
    swept = {_column(key, _kind(value)) for key, value in values if value is not None}
    return joined([*added_columns(rows).values(), *swept])


@cache
def _column(key: str, kind: Kind) -> Column:
    return Column(key, kind, "A swept key.", is_key=True)


def _kind(value: Any) -> Kind:
    return "text" if type(value) is int and abs(value) > MAX_WHOLE else _KINDS.get(type(value), "text")


def cell_of(row: Figures, column: Column) -> Any:
    """Also in a row whose own sweep held the key fixed, if the column's type holds its value."""
    value = value_in(row["config"], column.name)
    if column.kind == "text" and not isinstance(value, str | None):
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    if value is None or not column.takes(value):
        return None
    return float(value) if column.kind == "float" else int(value) if column.kind == "int" else value
