"""The columns of swept keys, such as `model.kwargs.width`. Their values come from each row's config."""

import json
from collections.abc import Collection
from functools import cache
from typing import Any

from bench_runner.config.helper_keys import helpers_of
from bench_runner.core import tree
from bench_runner.core.columns import Column, Kind, added_columns, joined
from bench_runner.core.limits import MAX_WHOLE
from bench_runner.core.row import Row
from bench_runner.core.tree import Tree

_KINDS: dict[type, Kind] = {bool: "bool", int: "int", float: "float"}


def config_value(config: Tree, key: str) -> Any:
    """The value of a dotted key or a helper key. A Hydra model's keys also go by their names in its project."""
    helper = helpers_of(config).get(key)
    if helper:
        return helper["value"]
    if key.startswith("model.") and config["model"]["source"] == "hydra":
        project_key = "model.contents." + key.removeprefix("model.").removeprefix("kwargs.")
        if tree.has(config, project_key):
            return tree.get(config, project_key)
    return tree.get(config, key)


def extra_columns(rows: Collection[Row]) -> dict[str, Column]:
    """The columns that a table of these rows has beyond the standard ones: those of plug-ins and of swept keys."""
    swept = set()
    for row in rows:
        for key in row["config"].get("swept") or ():
            value = config_value(row["config"], key)
            if value is not None:
                swept.add(_swept_column(key, _kind_of(value)))
    return joined([*added_columns(rows).values(), *swept])


@cache
def _swept_column(key: str, kind: Kind) -> Column:
    return Column(key, kind, "A swept key.", is_key=True)


def _kind_of(value: object) -> Kind:
    if type(value) is int and abs(value) > MAX_WHOLE:
        return "text"
    return _KINDS.get(type(value), "text")


def swept_cell(row: Row, column: Column) -> Any:
    """A row's value in a swept key's column, or None if the column's type cannot hold it.

    A row has a value also if its own sweep held the key fixed.
    """
    value = config_value(row["config"], column.name)
    if column.kind == "text" and not isinstance(value, str | None):
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    if value is None or not column.takes(value):
        return None
    if column.kind == "float":
        return float(value)
    if column.kind == "int":
        return int(value)
    return value
