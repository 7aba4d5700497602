"""The keys and conditions of `--columns`, `--sort` and `--where`, which name a column or a config key."""

import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from bench_runner.config.helper_keys import helpers_of
from bench_runner.core import tree, units
from bench_runner.core.columns import COLUMNS
from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.row import Row, value_of
from bench_runner.store.swept import config_value, extra_columns

_CONDITION = re.compile(r"\s*([\w.-]+)\s*(<=|>=|!=|==|=|<|>)\s*(.*?)\s*", re.DOTALL)
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NUMBER_IN_TEXT = re.compile(r"(\d+(?:\.\d+)?)")


def column_or_key(row: Row, key: str) -> Any:
    """The value of a column, or else of a key of the row's config."""
    return value_of(row, key) if key in row else config_value(row["config"], key)


def check_key(key: str, rows: Sequence[Row]) -> None:
    """Refuses a key that is neither a column nor in any row's config."""
    if not rows or key in COLUMNS:
        return
    extra = extra_columns(rows)
    if key in extra or any(tree.has(row["config"], key) or key in helpers_of(row["config"]) for row in rows):
        return
    hint = nearest(key, [*COLUMNS, *extra, *dict(tree.leaves(rows[0]["config"]))], most_listed=0)
    sentences = [f"{key} is neither a column nor a config key.", hint, "docs/reference/columns.md lists the columns."]
    raise UsageError(" ".join(filter(None, sentences)))


def natural_order(value: Any) -> list[Any]:
    """A sort key that puts numbers in order of size, also within text, so that 64 comes before 128."""
    if isinstance(value, int | float):
        return ["", value]
    parts = _NUMBER_IN_TEXT.split(str(value))  # Text and numbers alternate.
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def parse_condition(condition: str, rows: Sequence[Row]) -> Callable[[Row], bool]:
    """The test that a condition such as `status=ok` or `time_s<50ms` stands for."""
    match = _CONDITION.fullmatch(condition)
    if not match or not match[3]:
        raise UsageError(f"Cannot read --where {condition}. Write it like status=ok or 'time_s<50ms', in quotes.")
    key, sign, written = match.groups()
    check_key(key, rows)
    if sign in _ORDERINGS:
        return _ordering_test(key, _ORDERINGS[sign], written)

    choices = [written, *written.split(",")]

    def is_listed(row: Row) -> bool:
        return any(_equals(column_or_key(row, key), choice) for choice in choices)

    if sign == "!=":
        return lambda row: not is_listed(row)
    return is_listed


def _ordering_test(key: str, compare: Callable[[Any, Any], bool], written: str) -> Callable[[Row], bool]:
    limit = written if key == "started_at" else _parse_number(key, written)

    def test(row: Row) -> bool:
        value = column_or_key(row, key)
        if value is None:
            return False
        if isinstance(value, str) and value.isdecimal():
            value = int(value)
        if isinstance(value, list | dict) or isinstance(value, str) != isinstance(limit, str):
            raise UsageError(f"{key} holds {value}, which is no number. Use = with a list of values.")
        return compare(value, limit)

    return test


def _parse_number(key: str, written: str) -> float:
    """A plain number, or one with a unit that suits the key's name."""
    with suppress(ValueError):
        return float(written)
    try:
        if key.endswith("_bytes"):
            return units.parse_size(written)
        if key.endswith("_s"):
            return units.parse_seconds(written)
        if key.endswith("_percent"):
            return units.parse_share(written) * 100
        return units.parse_share(written)
    except ValueError as error:
        raise UsageError(f"--where {key}: {error}.") from None


def _equals(value: Any, written: str) -> bool:
    if value is None or isinstance(value, bool):
        return written.lower() == {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, int | float):
        with suppress(ValueError):
            return value == float(written)
    return str(value) == written
