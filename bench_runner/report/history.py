"""A signature's history as tables, with a line for each version of its code and of torch."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import TextIO

from rich.console import Console

from bench_runner.comparing.versions import Version, versions
from bench_runner.core import units
from bench_runner.core.columns import Figures
from bench_runner.report.comparisons import ratio_text
from bench_runner.report.console import Field, print_table, say
from bench_runner.report.markdown import escape, table_lines

DRIFTS = "Times from different moments drift with the machine. Only a paired ratio shows a small change."
_SUBJECT_WIDTH = 22
_NUMBERS = ("runs", "time", "memory", "paired (99%)")


def label_of(version: Version) -> str:
    """The version's commit, with a mark for edits. Outside git, the hash of its source."""
    first = version.lines[0]
    source = (first["source_hash"] or "")[:6]
    if not first["git_commit"]:
        return f"source {source}" if source else ""
    if first["git_dirty"]:
        return f"{first['git_commit'][:7]}+{source or 'edits'}"
    return first["git_commit"][:7]


def _cells(version: Version, shows_torch: bool) -> dict[str, str]:
    """The version's line of the table, by heading."""
    last = version.lines[-1]
    cells = dict.fromkeys(("code", "subject", "torch", "measured", *_NUMBERS, "against"), "")
    cells["code"] = label_of(version)
    cells["runs"] = str(len(version.lines))
    if last["subject"]:
        cells["subject"] = _shortened(last["subject"])
    else:
        cells["measured"] = last["started_at"][:10]
    if shows_torch:
        cells["torch"] = last["torch_version"] or ""
    time_s = version.median("time_s")
    peak_bytes = version.median("peak_memory_bytes")
    if time_s:
        cells["time"] = units.seconds(time_s)
    elif not peak_bytes:
        cells["time"] = last["status"]
    if peak_bytes:
        cells["memory"] = units.size(int(peak_bytes))
    if version.paired:
        cells["paired (99%)"] = ratio_text(version.paired)
        cells["against"] = version.paired["against"]
    return cells


def _shortened(subject: str) -> str:
    if len(subject) <= _SUBJECT_WIDTH:
        return subject
    return f"{subject[: _SUBJECT_WIDTH - 1]}…"


def _tables(lines: Sequence[Figures]) -> Iterator[tuple[str, list[Field[Figures]], list[Figures]]]:
    """The title, columns and rows of a table for each benchmark and kind of device."""
    for (benchmark, device), section in versions(lines).items():
        torch_versions = {version.lines[0]["torch_version"] for version in section} - {None}
        rows = [_cells(version, shows_torch=len(torch_versions) > 1) for version in section]
        headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
        title = f"{lines[0]['signature']} {benchmark}"
        if device:
            title += f" on {device}"
        if len(torch_versions) == 1:
            title += f", torch {torch_versions.pop()}"
        yield title, [Field(heading, itemgetter(heading), heading in _NUMBERS) for heading in headings], rows


def print_history(console: Console, lines: Sequence[Figures]) -> None:
    for title, fields, rows in _tables(lines):
        say(console, title, "bold")
        print_table(console, fields, rows)
    say(console, DRIFTS, "dim")


def write_history(stream: TextIO, lines: Sequence[Figures]) -> None:
    """Writes the tables as Markdown."""
    for title, fields, rows in _tables(lines):
        table = table_lines(fields, rows)
        stream.write("\n".join([f"### {escape(title)}", "", *table, "", ""]))
    stream.write(f"{DRIFTS}\n")
