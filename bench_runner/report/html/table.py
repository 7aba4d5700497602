"""The report's table, as data for its script to sort, filter and page through."""

from collections.abc import Sequence
from typing import Any

from bench_runner.config.compose.overrides import quoted
from bench_runner.core.row import Row
from bench_runner.report.console import Field
from bench_runner.report.fields import all_fields
from bench_runner.report.text import printable, reproduce_command, short_path
from bench_runner.status import Status, is_failure
from bench_runner.store.differences import setting, varying_paths
from bench_runner.store.store import Store


def table_data(rows: Sequence[Row], devices: Sequence[str | None], store: Store) -> dict[str, Any]:
    """`devices` has the kind of device that each row is filed under."""
    fields, paths = all_fields(rows), varying_paths(rows)
    columns = [(field, [printable(field.text(row)) for row in rows]) for field in fields]
    columns = [(field, cells) for field, cells in columns if any(cells)]
    return {
        "columns": [{"heading": field.heading, "isNumber": field.is_number} for field, _ in columns],
        "rows": [
            {
                "cells": [cells[number] for _, cells in columns],
                "order": [_order(field, row) for field, _ in columns],
                "facets": {
                    "model": row["model"],
                    "benchmark": row["benchmark"],
                    "device": device or "",
                    "status": row["status"],
                },
                "tone": "" if row["status"] == Status.OK else "failed" if is_failure(row["status"]) else "answered",
                "cause": printable(row["error"] or ""),
                "warnings": printable(row["warnings"] or ""),
                "command": reproduce_command(
                    row["signature"], store, [f"{key}={quoted(path)}" for key in paths if (path := setting(row, key))]
                ),
                "files": [short_path(path) for path in (_log(row, store), row["trace"], row["artifact"]) if path],
            }
            for number, (row, device) in enumerate(zip(rows, devices, strict=True))
        ],
    }


def _order(field: Field, row: Row) -> float | None:
    """What a cell sorts by, if not by its text."""
    value = row.get(field.column) if field.column else None
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def _log(row: Row, store: Store) -> str | None:
    return (
        str(store.log_path(row["signature"], row["run_id"]))
        if row["run_id"] and row["error"] and not row["imported_from"]
        else None
    )
