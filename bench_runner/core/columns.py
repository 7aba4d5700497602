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
    """One column of a parquet file. A plug-in declares its own in its spec's `columns`."""

    name: str  # It ends in its unit. Tables write those in `_s` and `_bytes` as times and sizes.
    kind: Kind
    meaning: str
    is_key: bool = False  # whether it is a swept key, whose values are in the row's config

    def __post_init__(self) -> None:
        if not (self.is_key or self.name.isidentifier()) or self.kind not in get_args(Kind):
            raise ValueError(f"the column {self.name} needs a plain name, and a kind of {', '.join(get_args(Kind))}")

    def takes(self, value: object) -> bool:
        """Returns whether the column can hold a value."""
        if value is None or self.kind == "json":
            return True
        if isinstance(value, bool):
            return self.kind == "bool"
        if isinstance(value, str):
            return self.kind == "text" or (self.kind == "time" and _is_time_with_zone(value))
        if not isinstance(value, int | float):
            return False
        if self.kind == "int":
            return value % 1 == 0 and -(2**63) <= value < 2**63
        return self.kind == "float"


def _is_time_with_zone(text: str) -> bool:
    try:
        return datetime.fromisoformat(text).tzinfo is not None
    except ValueError:
        return False


_KINDS: dict[object, Kind] = {str: "text", int: "int", float: "float", bool: "bool", IsoTime: "time"}


def _kind_of(annotation: Any) -> Kind:
    if get_origin(annotation) in (Union, UnionType):
        annotation = get_args(annotation)[0]  # The second is None or MaybeNone.
    if get_origin(annotation) is Literal:
        return "text"
    return _KINDS.get(annotation, "json")


def _columns_of(section: type) -> tuple[Column, ...]:
    """Returns the columns that one of the sections of `Row` declares."""
    columns = []
    for name, annotated in section.__annotations__.items():
        annotation, meaning = get_args(annotated)
        columns.append(Column(name, _kind_of(annotation), meaning))
    return tuple(columns)


SECTIONS = {title: _columns_of(section) for title, section in ROW_SECTIONS.items()}
COLUMNS = {column.name: column for section in SECTIONS.values() for column in section}
IDENTITY = SECTIONS["Identity"]
ENVIRONMENT = SECTIONS["Environment"]

_ROW_KEY_COLUMNS = (
    Column("signature", "text", "The experiment."),
    Column("run_id", "text", "With `benchmark`, the row of results.parquet that this sample belongs to."),
    Column("benchmark", "text", "The benchmark."),
)
SAMPLE_COLUMNS = (
    *_ROW_KEY_COLUMNS,
    Column(
        "stage",
        "text",
        "`step` for the whole step, a part of it such as `forward`, or a speed-up's `paired` or `paired_baseline`.",
    ),
    Column("process", "int", "Which process took it, from 0."),
    Column("iteration", "int", "Its place among that process's timed steps, from 0."),
    Column("time_s", "float", "The time."),
)
TELEMETRY_COLUMNS = (
    *_ROW_KEY_COLUMNS,
    Column("metric", "text", "One of the telemetry columns."),
    Column("time_s", "float", "When it was read, in seconds from the benchmark's start."),
    Column("value", "float", "The reading."),
)


def added_columns(rows: Iterable[Mapping[str, Any]]) -> dict[str, Column]:
    """Returns the columns that plug-ins gave these rows. A row declares its own, so it opens without the plug-in."""
    return joined(
        Column(name, *declaration) for row in rows for name, declaration in (row.get("added_columns") or {}).items()
    )


def joined(columns: Iterable[Column]) -> dict[str, Column]:
    """Returns the columns that are no standard ones, by name. One declared with two kinds gets one that holds both."""
    by_name: dict[str, Column] = {}
    for column in columns:
        known = by_name.setdefault(column.name, column)
        if known.kind != column.kind:
            by_name[column.name] = replace(known, kind=_wider_kind(known.kind, column))
    return {name: by_name[name] for name in sorted(by_name) if name not in COLUMNS}


def _wider_kind(kind: Kind, column: Column) -> Kind:
    """Returns a kind that holds the values of `kind` and those of a column of another."""
    if not column.is_key:
        return "json"
    if {kind, column.kind} == {"int", "float"}:
        return "float"
    return "text"


def set_up_time_s(row: Row) -> float:
    """Returns all that a setting costs before its first step."""
    return (row.get("export_s") or 0.0) + (row.get("quantize_s") or 0.0) + (row.get("compile_s") or 0.0)
