"""The report's table, as data for its script to sort, filter and page through."""

from collections.abc import Sequence
from typing import Any

from bench_runner.config.compose.overrides import quoted
from bench_runner.core.row import Row, value_of
from bench_runner.report.console import Field
from bench_runner.report.fields import all_fields
from bench_runner.report.row_files import file_of
from bench_runner.report.text import printable, reproduce_command
from bench_runner.status import Status, is_failure
from bench_runner.store.differences import setting, varying_paths
from bench_runner.store.store import Store


def table_data(rows: Sequence[Row], devices: Sequence[str | None], store: Store) -> dict[str, Any]:
    """The table's columns that are not empty, and its rows. `devices` has the device that each row is filed under."""
    fields = [field for field in all_fields(rows) if any(field.text(row) for row in rows)]
    path_keys = varying_paths(rows)
    lines = [
        {
            "cells": [printable(field.text(row)) for field in fields],
            "order": [_sort_value(field, row) for field in fields],
            "facets": {
                "model": row["model"],
                "benchmark": row["benchmark"],
                "device": device or "",
                "status": row["status"],
            },
            "tone": _tone(row["status"]),
            "cause": printable(row["error"] or ""),
            "warnings": printable(row["warnings"] or ""),
            "command": _command(row, store, path_keys),
            "files": _files(row, store),
        }
        for row, device in zip(rows, devices, strict=True)
    ]
    return {"columns": [{"heading": field.heading, "isNumber": field.is_number} for field in fields], "rows": lines}


def _sort_value(field: Field[Row], row: Row) -> float | None:
    """The number that a cell sorts by. With None it sorts by its text."""
    if field.column is None:
        return None
    value = value_of(row, field.column)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    return None


def _tone(status: str) -> str:
    """The CSS class of a row."""
    if status == Status.OK:
        return ""
    return "failed" if is_failure(status) else "answered"


def _command(row: Row, store: Store, path_keys: Sequence[str]) -> str:
    overrides = [f"{key}={quoted(setting(row, key))}" for key in path_keys if setting(row, key)]
    return reproduce_command(row["signature"], store, overrides)


def _files(row: Row, store: Store) -> list[str]:
    """The row's log if it has an error, its trace and its artifact."""
    files = [file_of(row, path) for path in (row["trace"], row["artifact"]) if path]
    if row["run_id"] and row["error"] and not row["imported_from"]:
        files.insert(0, file_of(row, store.log_path(row["signature"], row["run_id"])))
    return files
