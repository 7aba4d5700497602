"""What the report gives its script to draw, from stored rows. test_browser.py has the page in a browser."""

import json
import re
from pathlib import Path

import pytest

from tests.harness import known
from tests.stored import command, store_sweep

pytestmark = pytest.mark.quick

MODEL = [*known("Scales"), "suite=inference"]


def all_charts(*words):
    """The charts of each section by that section's title, and the table's rows."""
    command("report", *words)
    page = Path("report.html").read_text()
    data = json.loads(re.search(r'<script id="data" type="application/json">(.*?)</script>', page)[1])
    titles = re.findall(r'<section class="charts">\s*<h2>(.*?)</h2>', page)
    return dict(zip(titles, data["sections"], strict=True)), data["rows"]


def report(*words):
    """The first chart of each section, and the table's rows."""
    sections, rows = all_charts(*words)
    return {title: cards[0] for title, cards in sections.items()}, rows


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
    assert points(charts["Speed and memory"]) == {
        "off the front": [(4, 2)],
        "the fastest for its memory": [(1, 1), (2, 4)],
    }
    assert charts["What fits"]["traces"][0]["z"] == [[0, 0, 0, 1]]
    assert [row["tone"] for row in rows] == ["", "", "", "answered"]


def test_a_study_has_a_chart_of_each_key_and_a_front_for_each_architecture():
    def figures(row):
        size = row["config"]["model"]["width"] * row["config"]["model"]["depth"]
        return {"time_s": row["batch_size"] ** 2 / 64 * size, "peak_memory_bytes": row["batch_size"] * size * 2**20}

    store_sweep(
        "model=waveunet", "model.width=4,16", "model.depth=2,4", "batch_size=1,2", "suite=inference", figures=figures
    )
    sections, _ = all_charts()
    assert list(sections) == ["Throughput", "Speed and memory"]
    by_key = {chart["layout"]["xaxis"]["title"]["text"]: points(chart) for chart in sections["Throughput"]}
    assert list(by_key) == ["model.width", "model.depth", "batch size"]
    assert by_key["model.width"]["depth=2 batch=1"] == [("4", 8), ("16", 2)]
    assert by_key["model.depth"]["width=16 batch=2"] == [("2", 1), ("4", 0.5)]
    (chart,) = sections["Speed and memory"]
    fronts = {trace["name"]: trace["x"] for trace in chart["traces"] if trace["mode"] == "lines+markers"}
    assert fronts == {
        "width=4 depth=2": [8],
        "width=4 depth=4": [16],
        "width=16 depth=2": [32],
        "width=16 depth=4": [64],
    }
    assert sorted(label["text"] for label in chart["labels"]) == ["batch=1"] * 4 + ["batch=2"] * 4


def test_several_profiles_share_one_chart():
    def figures(row):
        costs = {"aten::mm": 2.0 * row["batch_size"], "aten::relu": 3.0}
        return {"top_operators": [{"name": name, "time_s": s, "allocated_bytes": 0} for name, s in costs.items()]}

    store_sweep(*MODEL, "batch_size=1,2", figures=figures)
    (chart,) = all_charts()[0]["Operators"]
    assert chart["layout"]["yaxis"]["ticktext"] == ["mm", "relu"]
    assert points(chart) == {"batch=1": [(2, 0), (3, 1)], "batch=2": [(4, 0), (3, 1)]}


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
