"""What the report gives its script to draw, from stored rows. test_browser.py has the page in a browser."""

import json
import re
from pathlib import Path

import pytest

from tests.harness import known
from tests.stored import command, store_sweep

pytestmark = pytest.mark.quick

MODEL = [*known("Scales"), "suite=inference"]


def report(*words):
    """The first chart of each section by that section's title, and the table's rows."""
    command("report", *words)
    page = Path("report.html").read_text()
    data = json.loads(re.search(r'<script id="data" type="application/json">(.*?)</script>', page)[1])
    titles = re.findall(r'<section class="charts">\s*<h2>(.*?)</h2>', page)
    charts = {title: cards[0] for title, cards in zip(titles, data["sections"], strict=True)}
    return charts, data["rows"]


def points(chart):
    return {trace["name"]: list(zip(trace["x"], trace["y"], strict=True)) for trace in chart["traces"]}


def test_charts_over_the_batch_size():
    def figures(row):
        if row["batch_size"] == 8:
            return {"status": "oom", "error": "Out of memory."}
        return {"time_s": {1: 1.0, 2: 0.5, 4: 2.0}[row["batch_size"]], "is_baseline": True}

    store_sweep(*MODEL, "batch_size=1,2,4,8", figures=figures)
    charts, rows = report()
    assert list(charts) == ["Throughput", "Speed and memory", "What fits"]
    assert points(charts["Throughput"]) == {"fp32 default": [("1", 1), ("2", 4), ("4", 2)]}
    assert points(charts["Speed and memory"]) == {"beaten": [(4, 2)], "the fastest for its memory": [(1, 1), (2, 4)]}
    assert charts["What fits"]["traces"][0]["z"] == [[0, 0, 0, 1]]
    assert [row["tone"] for row in rows] == ["", "", "", "answered"]


def test_the_history_has_every_run_of_a_signature():
    for time_s in (2.0, 3.0):
        store_sweep(*MODEL, figures=lambda row, time_s=time_s: {"time_s": time_s})
    charts, rows = report()
    assert len(rows) == 1
    assert charts["History"]["traces"][0]["y"] == [2, 3]


def test_a_score_is_drawn_against_the_time_that_it_took():
    def figures(row):
        return {"top1_accuracy": 0.25 * row["batch_size"], "validation_s": 6 / row["batch_size"]}

    store_sweep(*MODEL, "batch_size=1,2", figures=figures)
    assert points(report()[0]["Quality"]) == {"batch=2": [(3, 50)], "batch=1": [(6, 25)]}


def test_nothing_to_report():
    store_sweep(*MODEL)
    assert "no matching rows" in command("report", "--where", "batch_size>9", code=2).err
