"""Markdown in which users' text stays text."""

import re
from collections.abc import Sequence

from bench_runner.report.console import Field, Line
from bench_runner.report.text import on_one_line

_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")  # An underscore within a word is no emphasis.
_MENTION = re.compile(r"(?<!\w)[@#](?=\w)")


def escape(text: str) -> str:
    """The text on one line, with all markup escaped."""
    escaped = _MARKUP.sub(r"\\\g<0>", on_one_line(text))
    return _MENTION.sub(r"\g<0><!-- -->", escaped)  # The comment keeps `@name` from notifying someone.


def code(text: str) -> str:
    """The text as inline code. It is not safe in a table's cell, where `|` ends the cell."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    if not longest_run:
        return f"`{on_one_line(text)}`"
    fence = "`" * (longest_run + 1)
    return f"{fence} {on_one_line(text)} {fence}"


def table_lines(fields: Sequence[Field[Line]], rows: Sequence[Line]) -> list[str]:
    if not fields:
        return []
    return markdown_lines(
        headings=[escape(field.heading) for field in fields],
        are_numbers=[field.is_number for field in fields],
        body=[[escape(field.text(row)) for field in fields] for row in rows],
    )


def markdown_lines(headings: Sequence[str], are_numbers: Sequence[bool], body: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table whose cells are Markdown already."""
    alignments = ["---:" if is_number else "---" for is_number in are_numbers]
    return [f"| {' | '.join(cells)} |" for cells in (headings, alignments, *body)]
