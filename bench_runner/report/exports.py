"""The results as CSV, JSON and Markdown."""

import csv
import json
import re
from collections.abc import Sequence
from typing import Any, TextIO

from bench_runner.report.terminal import FIGURES, LOADER_FIGURES, SPEEDUP_FIGURES, STAGE_FIGURES, Field, setting_fields
from bench_runner.results.columns import COLUMNS
from bench_runner.results.differences import MAIN_SETTINGS, varying_keys
from bench_runner.results.table import Row, flatten


def write_json(rows: Sequence[Row], stream: TextIO) -> None:
    json.dump(list(rows), stream, indent=1)
    stream.write("\n")


def write_csv(rows: Sequence[Row], stream: TextIO) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(COLUMNS)
    for row in map(flatten, rows):
        writer.writerow(_as_text_cell(row[name]) for name in COLUMNS)


def _as_text_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def write_markdown(rows: Sequence[Row], stream: TextIO) -> None:
    def plain(column: str) -> Field:
        return Field(column, lambda row: row[column] or "", is_number=False)

    settings = setting_fields(list(dict.fromkeys([*MAIN_SETTINGS, *varying_keys(rows)])))
    fields = [
        *settings,
        plain("benchmark"),
        plain("device_name"),
        plain("status"),
        *FIGURES,
        *STAGE_FIGURES[:3],
        *LOADER_FIGURES,
        *SPEEDUP_FIGURES,
    ]
    fields = [field for field in fields if any(field.text(row) for row in rows)]
    lines = [[_escape(field.heading) for field in fields], ["---:" if f.is_number else "---" for f in fields]]
    lines += [[_escape(field.text(row)) for field in fields] for row in rows]
    stream.writelines(f"| {' | '.join(cells)} |\n" for cells in lines)


def _escape(text: str) -> str:
    # An underscore within a word is no emphasis.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


WRITERS = {"csv": write_csv, "json": write_json, "markdown": write_markdown}
