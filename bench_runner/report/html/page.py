"""Puts the report together: its recommendations, warnings, charts and table."""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from bench_runner.core.row import Row
from bench_runner.core.tree import Tree
from bench_runner.report import cluster_plan, front
from bench_runner.report.html import (
    curve_charts,
    fit_chart,
    front_charts,
    key_charts,
    memory_charts,
    pareto_chart,
    replay_charts,
    setting_charts,
    time_charts,
)
from bench_runner.report.html.figure import Chart, Panel
from bench_runner.report.html.table import table_data
from bench_runner.report.html.template import read_asset, write_page
from bench_runner.report.notes import causes_and_warnings
from bench_runner.report.recommendation import recommendations
from bench_runner.report.text import describe_counts, printable, section_title
from bench_runner.store.differences import in_sections
from bench_runner.store.rows import signature_rows
from bench_runner.store.selection import Selection
from bench_runner.store.store import Store
from bench_runner.tuning.stored import answer_of

_MAX_OPEN = 6  # recommendations or notes. The others are folded away.
_MAX_NOTES = 200
_SHELL_LINE = re.compile(r"(launcher\.(setup|python)=).*", re.DOTALL)

_Draw = Callable[[Panel], Iterator[Chart]]


class _Section(NamedTuple):
    title: str
    note: str
    draw: _Draw


_SECTIONS = (
    _Section("Throughput", "Higher is faster. The bars are 95% intervals within one run.", key_charts.throughput),
    _Section("Speed and memory", "Up and to the left is better.", pareto_chart.speed_and_memory),
    _Section("Speed-ups", "Against each row's baseline, with 99% intervals.", setting_charts.speedups),
    _Section("Speed-up by size", "Each call was interleaved with the baseline's.", replay_charts.speedup_by_size),
    _Section("Time by size", "The mean of the calls in each range of sizes.", replay_charts.time_by_size),
    _Section("Loss curves", curve_charts.NOTE, curve_charts.loss_curves),
    _Section("What fits", "The allocator's peak, with weights, inputs and optimizer state.", fit_chart.what_fits),
    _Section("Where the memory goes", "What is held at the moment of the peak.", memory_charts.parts),
    _Section("A training step", "Where its time goes.", setting_charts.stages),
    _Section("Operators", "From the profile, which runs slower than the timed steps.", setting_charts.operators),
    _Section("Quality", "Up and to the left is better.", setting_charts.quality),
    _Section("Telemetry", "Read only during the timed steps.", time_charts.telemetry),
    _Section(
        "History",
        "Every run of these signatures in the store. Runs are not paired, so they drift.",
        time_charts.history,
    ),
)


def write_report(store: Store, selection: Selection, path: Path) -> None:
    rows = selection.rows
    panels = _panels(store, selection)
    tune_answer: Tree = {}
    command = None
    if selection.sweep:
        tune_answer = answer_of(selection.sweep) or {}
        command = shareable_command(selection.sweep.command)

    sections = _chart_sections(panels, tune_answer)
    device_of = {id(row): panel.device for panel in panels for row in panel.rows}
    table = table_data(rows, [device_of[id(row)] for row in rows], store)
    notes = sorted(causes_and_warnings(rows), key=lambda note: not note.is_failure)
    write_page(
        path,
        "page.html",
        data={"sections": [section["cards"] for section in sections], **table},
        title=selection.title,
        command=command,
        counts=describe_counts(rows),
        is_live=selection.activity.is_live,
        machines=sorted({f"{row['device_name']}, torch {row['torch_version']}" for row in rows if row["device_name"]}),
        recommendations=recommendations(rows, store),
        front=_front_table(tune_answer),
        cluster={"title": cluster_plan.TITLE, "legend": cluster_plan.LEGEND, "plans": list(_cluster_plans(panels))},
        notes=notes[:_MAX_NOTES],
        unlisted_notes=max(0, len(notes) - _MAX_NOTES),
        damaged=list(store.damaged),
        max_open=_MAX_OPEN,
        sections=sections,
        script=read_asset("page.js"),
    )


def shareable_command(command: str) -> str:
    """The command without its shell lines, which often export a token."""
    return shlex.join(_SHELL_LINE.sub(r"\1...", word) for word in shlex.split(command))


def _panels(store: Store, selection: Selection) -> list[Panel]:
    telemetry = {id(entry.row): entry.telemetry for entry in selection.entries}

    @cache
    def history(signature: str) -> list[Row]:
        if selection.file:
            runs = [row for row in selection.rows if row["signature"] == signature and row["started_at"]]
            return sorted(runs, key=itemgetter("started_at"))
        if len(store.run_ids(signature)) < 2:  # One run is no history, so its record need not be read again.
            return []
        return signature_rows(store, signature)

    return [
        Panel(model, benchmark, device, rows, telemetry=lambda row: telemetry[id(row)], history=history)
        for (model, benchmark, device), rows in in_sections(selection.rows).items()
    ]


def _chart_sections(panels: Sequence[Panel], tune_answer: Tree) -> list[dict[str, Any]]:
    """The sections that have any chart, each with its cards."""
    front_section = _Section(
        "Speed against quality and memory", "Up and to the left is better.", partial(front_charts.charts, tune_answer)
    )
    sections = []
    for section in (front_section, *_SECTIONS):
        cards = [_card(panel, chart) for panel in panels for chart in section.draw(panel)]
        if cards:
            sections.append({"title": section.title, "note": section.note, "cards": cards})
    return sections


def _card(panel: Panel, chart: Chart) -> dict[str, Any]:
    """A chart with its title, and the facets that the page filters it by."""
    title = section_title(panel.model, panel.benchmark, panel.device)
    return {
        "title": printable(f"{chart.subject}: {title}" if chart.subject else title),
        "facets": {"model": panel.model, "benchmark": panel.benchmark, "device": panel.device or ""},
        **vars(chart),
    }


def _cluster_plans(panels: Sequence[Panel]) -> Iterator[dict[str, Any]]:
    """The title, the columns that are not empty, the rows and the notes of each panel's plan of a cluster run."""
    for panel in panels:
        plan = cluster_plan.cluster_plan(panel.rows)
        if plan:
            fields = [field for field in plan.fields if any(map(field.text, plan.rows))]
            title = section_title(panel.model, panel.benchmark, panel.device)
            yield {"title": title, "fields": fields, "rows": plan.rows, "notes": plan.notes}


def _front_table(tune_answer: Tree) -> list[list[str]]:
    """The cells of the Pareto front's table, with its headings first and no empty column."""
    points = tune_answer.get("front", ())
    if len(points) < 2:
        return []
    fields = [field for field in front.fields_of(tune_answer) if any(map(field.text, points))]
    headings = [field.heading for field in fields]
    return [headings, *([field.text(point) for field in fields] for point in points)]
