"""The columns of the parquet files: their names, types and meanings."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from bench_runner.core.row import ROW_SECTIONS, IsoTime, Row

Kind = Literal["text", "int", "float", "bool", "time", "json"]


# Values by column, as a worker or a plug-in reports them. They are checked at run time, and then enter a `Row`.
Figures = dict[str, Any]


@dataclass(frozen=True)
class Column:
    name: str  # It ends in its unit. Tables write those in `_s` and `_bytes` as times and sizes.
    kind: Kind
    meaning: str
    is_key: bool = False  # of the config, which has its values

    def __post_init__(self) -> None:
        if not (self.is_key or self.name.isidentifier()) or self.kind not in get_args(Kind):
            raise ValueError(f"the column {self.name} needs a plain name, and a kind of {', '.join(get_args(Kind))}")

    def takes(self, value: object) -> bool:
        if self.kind == "time" and isinstance(value, str):
            try:
                return datetime.fromisoformat(value).tzinfo is not None
            except ValueError:
                return False
        if value is None or self.kind == "json":
            return True
        if isinstance(value, bool | str):
            return self.kind == ("text" if isinstance(value, str) else "bool")
        if self.kind == "int":
            return isinstance(value, int | float) and value % 1 == 0 and -(2**63) <= value < 2**63
        return self.kind == "float" and isinstance(value, int | float)


def _columns(*rows: tuple[str, Kind, str]) -> tuple[Column, ...]:
    return tuple(Column(*row) for row in rows)


_KINDS: dict[object, Kind] = {str: "text", int: "int", float: "float", bool: "bool", IsoTime: "time"}


def _kind_of(annotation: Any) -> Kind:
    if get_origin(annotation) in (Union, UnionType):
        annotation = get_args(annotation)[0]  # The second is None or MaybeNone.
    if get_origin(annotation) is Literal:
        return "text"
    return _KINDS.get(annotation, "json")


def _columns_of(section: type) -> tuple[Column, ...]:
    columns = []
    for name, annotated in section.__annotations__.items():
        annotation, meaning = get_args(annotated)
        columns.append(Column(name, _kind_of(annotation), meaning))
    return tuple(columns)


SECTIONS = {title: _columns_of(section) for title, section in ROW_SECTIONS.items()}
COLUMNS = {column.name: column for section in SECTIONS.values() for column in section}
IDENTITY = SECTIONS["Identity"]
ENVIRONMENT = SECTIONS["Environment"]

SAMPLE_COLUMNS = _columns(
    ("signature", "text", "The experiment."),
    ("run_id", "text", "With `benchmark`, the row of results.parquet that this sample belongs to."),
    ("benchmark", "text", "The benchmark."),
    (
        "stage",
        "text",
        "`step` for the whole step, a part of it such as `forward`, or a speed-up's `paired` or `paired_baseline`.",
    ),
    ("process", "int", "Which process took it, from 0."),
    ("iteration", "int", "Its place among that process's timed steps, from 0."),
    ("time_s", "float", "The time."),
)
TELEMETRY_COLUMNS = (
    *SAMPLE_COLUMNS[:3],
    *_columns(
        ("metric", "text", "One of the telemetry columns."),
        ("time_s", "float", "When it was read, in seconds from the benchmark's start."),
        ("value", "float", "The reading."),
    ),
)


def added_columns(rows: Iterable[Mapping[str, Any]]) -> dict[str, Column]:
    """Those that plug-ins gave these rows. A row declares its own, so it opens without the plug-in."""
    declared = (Column(name, *rest) for row in rows for name, rest in (row.get("added_columns") or {}).items())
    return joined(declared)


def joined(columns: Iterable[Column]) -> dict[str, Column]:
    """By name. One that was declared with two types gets a type that holds both."""
    found: dict[str, Column] = {}
    for column in columns:
        if found.setdefault(column.name, column).kind != column.kind:
            kinds = {found[column.name].kind, column.kind}
            wider: Kind = "float" if kinds == {"int", "float"} else "text"
            found[column.name] = replace(found[column.name], kind=wider if column.is_key else "json")
    return {name: found[name] for name in sorted(found) if name not in COLUMNS}


def set_up_time_s(row: Row) -> float:
    """All that a setting costs before its first step."""
    return (row.get("export_s") or 0.0) + (row.get("quantize_s") or 0.0) + (row.get("compile_s") or 0.0)
