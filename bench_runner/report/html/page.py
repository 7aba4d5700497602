"""Puts the report together."""

import importlib.util
import json
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import jinja2

from bench_runner import __version__
from bench_runner.core.atomic import replacing
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row
from bench_runner.core.tree import Tree
from bench_runner.report import front
from bench_runner.report.html import front_charts, memory_charts, setting_charts, size_charts, time_charts
from bench_runner.report.html.figure import Chart, Panel
from bench_runner.report.html.table import table_data
from bench_runner.report.notes import causes_and_warnings
from bench_runner.report.recommendation import recommendations
from bench_runner.report.text import describe_counts, printable
from bench_runner.status import is_failure
from bench_runner.store.differences import in_sections
from bench_runner.store.record import now
from bench_runner.store.rows import signature_rows
from bench_runner.store.selection import Selection
from bench_runner.store.store import Store
from bench_runner.tuning.stored import answer_of

_HERE = Path(__file__).parent
_MOST_OPEN, _MOST_NOTES = 6, 200
_Section = tuple[str, str, Callable[[Panel], Iterator[Chart]]]
_SECTIONS: tuple[_Section, ...] = (
    ("Throughput", "Higher is faster. The bars are 95% intervals within one run.", size_charts.throughput),
    ("Speed and memory", "Up and to the left is better.", size_charts.frontier),
    ("Speed-ups", "Against each row's baseline, with 99% intervals.", setting_charts.speedups),
    ("What fits", "The allocator's peak, with weights, inputs and optimizer state.", size_charts.what_fits),
    ("Where the memory goes", "What is held at the moment of the peak.", memory_charts.parts),
    ("A training step", "Where its time goes.", setting_charts.stages),
    ("Operators", "From the profile, which runs slower than the timed steps.", setting_charts.operators),
    ("Quality", "Up and to the left is better.", setting_charts.quality),
    ("Telemetry", "Read only during the timed steps.", time_charts.telemetry),
    ("History", "Every run of these signatures in the store. Runs are not paired, so they drift.", time_charts.history),
)


def _shareable(command: str) -> str:
    """Without shell lines, which often export a token."""
    return shlex.join(
        re.sub(r"(launcher\.(setup|python)=).*", r"\1...", word, flags=re.DOTALL) for word in shlex.split(command)
    )


def _refuse_other_files(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{path} would get a web page, so its name must end in .html.")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if " · bench-runner</title>".encode() not in file.read(4096):
                raise UsageError(f"{path} is no report of ours, and is not overwritten. Choose another --out.")


def write_page(path: Path, template: str, data: object, **values: Any) -> None:
    """`data` is for the page's script."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters["printable"] = printable
    page = environment.get_template(template).render(
        # With no "<" in it, no text of the user's can end the script element.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        style=(_HERE / "page.css").read_text("utf-8"),
        plotly=_plotly_script(),
        written=f"Written by bench-runner {__version__} on {now()[:16].replace('T', ' at ')} UTC.",
        **values,
    )
    _refuse_other_files(path)
    with replacing(path) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="replace")


def _panels(store: Store, selection: Selection) -> list[Panel]:
    series = {id(entry.row): entry.telemetry for entry in selection.entries}

    @cache
    def history(signature: str) -> list[Row]:
        if selection.file:
            return sorted(
                (row for row in selection.rows if row["signature"] == signature and row["started_at"]),
                key=itemgetter("started_at"),
            )
        return signature_rows(store, signature) if len(store.run_ids(signature)) > 1 else []

    sections = in_sections(selection.rows).items()
    return [Panel(*key, rows, lambda row: series[id(row)], history) for key, rows in sections]


def _cards(panels: Sequence[Panel], draw: Callable[[Panel], Iterator[Chart]]) -> list[dict[str, Any]]:
    return [
        {
            "title": printable(f"{panel.model} {panel.benchmark}" + (f" on {panel.device}" if panel.device else "")),
            "facets": {"model": panel.model, "benchmark": panel.benchmark, "device": panel.device or ""},
            **vars(chart),
        }
        for panel in panels
        for chart in draw(panel)
    ]


def write_report(store: Store, selection: Selection, path: Path) -> None:
    rows, panels = selection.rows, _panels(store, selection)
    answer = (selection.sweep and answer_of(selection.sweep)) or {}
    of_the_search: _Section = (
        "Speed against quality and memory",
        "Up and to the left is better.",
        partial(front_charts.charts, answer),
    )
    sections = [
        {"title": title, "note": note, "cards": cards}
        for title, note, draw in (of_the_search, *_SECTIONS)
        if (cards := _cards(panels, draw))
    ]
    device_of = {id(row): panel.device for panel in panels for row in panel.rows}
    data = {
        "sections": [one["cards"] for one in sections],
        **table_data(rows, [device_of[id(row)] for row in rows], store),
    }
    notes = sorted(causes_and_warnings(rows), key=lambda note: note.kind == "warning" or not is_failure(note.kind))
    write_page(
        path,
        "page.html",
        data,
        title=selection.title,
        command=_shareable(selection.sweep.command) if selection.sweep else None,
        counts=describe_counts(rows),
        is_live=selection.activity.is_live,
        machines=sorted({f"{row['device_name']}, torch {row['torch_version']}" for row in rows if row["device_name"]}),
        recommendations=recommendations(rows, store),
        front=_front_table(answer),
        notes=notes[:_MOST_NOTES],
        unlisted_notes=max(0, len(notes) - _MOST_NOTES),
        damaged=list(store.damaged),
        most_open=_MOST_OPEN,
        sections=sections,
        script=(_HERE / "page.js").read_text("utf-8"),
    )


def _front_table(answer: Tree) -> list[list[str]]:
    """With its headings first, and no empty column."""
    if len(points := answer.get("front", ())) < 2:
        return []
    columns = [[field.heading, *map(field.text, points)] for field in front.fields_of(answer)]
    return [list(line) for line in zip(*(column for column in columns if any(column[1:])), strict=True)]


def _plotly_script() -> str:
    spec = importlib.util.find_spec("plotly")  # Only its script is needed, and importing it takes a while.
    assert spec is not None and spec.origin is not None
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text("utf-8")
