"""The formats of a paper's table."""

from collections.abc import Callable

from bench_runner.report.paper.latex import latex_lines
from bench_runner.report.paper.plain_text import markdown_table_lines
from bench_runner.report.paper.table import Table

FORMATS: dict[str, Callable[[Table], list[str]]] = {"latex": latex_lines, "markdown": markdown_table_lines}


def table_text(table: Table, format_name: str) -> str:
    return "".join(f"{line}\n" for line in FORMATS[format_name](table))
