"""Markdown in which users' text stays text."""

import re
from collections.abc import Sequence

from bench_runner.core.row import Row
from bench_runner.report.console import Field
from bench_runner.report.text import printable


def _on_one_line(text: str) -> str:
    return " ".join(printable(text).split())


def escape(text: str) -> str:
    """An underscore within a word is no emphasis. The comment keeps `@name` from notifying someone."""
    escaped = re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _on_one_line(text))
    return re.sub(r"(?<!\w)[@#](?=\w)", r"\g<0><!-- -->", escaped)


def code(text: str) -> str:
    """Not for a table's cell."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    gap = " " * (len(fence) > 1)
    return f"{fence}{gap}{_on_one_line(text)}{gap}{fence}"


def table_lines(fields: Sequence[Field], rows: Sequence[Row]) -> list[str]:
    lines = [[escape(field.heading) for field in fields], ["---:" if f.is_number else "---" for f in fields]]
    lines += [[escape(field.text(row)) for field in fields] for row in rows]
    return [f"| {' | '.join(cells)} |" for cells in lines if cells]
