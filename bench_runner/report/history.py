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
_SUBJECT = 22


def label_of(version: Version) -> str:
    first = version.lines[0]
    source = (first["source_hash"] or "")[:6]
    if not first["git_commit"]:
        return f"source {source}" if source else ""
    return str(first["git_commit"][:7] + f"+{source or 'edits'}" * bool(first["git_dirty"]))


def _cells(version: Version, shows_torch: bool) -> Figures:
    last, paired = version.lines[-1], version.paired
    time_s, peak, subject = version.median("time_s"), version.median("peak_memory_bytes"), last["subject"] or ""
    return {
        "code": label_of(version),
        "subject": subject if len(subject) <= _SUBJECT else f"{subject[: _SUBJECT - 1]}…",
        "torch": (last["torch_version"] or "") * shows_torch,
        "measured": last["started_at"][:10] * (not subject),
        "runs": str(len(version.lines)),
        "time": units.seconds(time_s) if time_s else "" if peak else last["status"],
        "memory": units.size(int(peak)) if peak else "",
        "paired (99%)": ratio_text(paired) if paired else "",
        "against": paired["against"] if paired else "",
    }


def _tables(lines: Sequence[Figures]) -> Iterator[tuple[str, list[Field], list[Figures]]]:
    for (benchmark, device), own in versions(lines).items():
        torches = {version.lines[0]["torch_version"] for version in own} - {None}
        rows = [_cells(version, len(torches) > 1) for version in own]
        numbers = ("runs", "time", "memory", "paired (99%)")
        fields = [Field(name, itemgetter(name), name in numbers) for name in rows[0] if any(row[name] for row in rows)]
        title = f"{lines[0]['signature']} {benchmark}" + f" on {device}" * bool(device)
        yield title + (f", torch {torches.pop()}" if len(torches) == 1 else ""), fields, rows


def print_history(console: Console, lines: Sequence[Figures]) -> None:
    for title, fields, rows in _tables(lines):
        say(console, title, "bold")
        print_table(console, fields, rows)
    say(console, DRIFTS, "dim")


def write_history(stream: TextIO, lines: Sequence[Figures]) -> None:
    """As Markdown."""
    for title, fields, rows in _tables(lines):
        table = table_lines(fields, rows)
        stream.write("\n".join([f"### {escape(title)}", "", *table, "", ""]))
    stream.write(f"{DRIFTS}\n")
