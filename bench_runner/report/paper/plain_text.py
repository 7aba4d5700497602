"""A paper's table in Markdown, and in a terminal."""

from collections.abc import Callable

from rich.console import Console

from bench_runner.report.console import Field, print_table, say
from bench_runner.report.markdown import escape, markdown_lines
from bench_runner.report.paper.table import Cell, Table

_SUPERSCRIPTS = str.maketrans("abcdefgh", "ᵃᵇᶜᵈᵉᶠᵍʰ")


def superscript(letters: str) -> str:
    return letters.translate(_SUPERSCRIPTS)


def _spelled(cell: Cell, escaped: Callable[[str], str], emphasis: str) -> str:
    text = escaped(cell.text)
    if cell.is_best:
        text = f"{emphasis}{text}{emphasis}"
    return " ".join(filter(None, [text, escaped(cell.interval), superscript("".join(cell.marks))]))


def _notes(table: Table) -> list[str]:
    return [*table.notes, *(f"{superscript(letter)} {note}" for letter, note in table.footnotes.items())]


def markdown_table_lines(table: Table) -> list[str]:
    if not table.lines:
        return []
    lines = markdown_lines(
        headings=[escape(table.flat_heading(heading)) for heading in table.headings],
        are_numbers=[heading.is_number for heading in table.headings],
        body=[[_spelled(cell, escape, emphasis="**") for cell in cells] for cells in table.lines],
    )
    return [*lines, "", *map(escape, _notes(table))]


def print_paper_table(console: Console, table: Table) -> None:
    def field(index: int) -> Field[list[Cell]]:
        heading = table.headings[index]
        return Field(table.flat_heading(heading), lambda cells: _spelled(cells[index], str, "*"), heading.is_number)

    print_table(console, [field(index) for index in range(len(table.headings))], table.lines, may_drop=False)
    for note in _notes(table):
        say(console, note.replace("Bold:", "Starred:"), "dim")
