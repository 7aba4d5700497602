"""A replay's figures in the tables and in the report."""

import pytest

from bench_runner.report.html import replay_charts
from bench_runner.report.html.figure import Panel
from bench_runner.store.selection import select
from tests.harness import known, write
from tests.stored import command, store_sweep

pytestmark = pytest.mark.quick


def replayed(row):
    is_paired = row["precision"] == "bf16"
    by_size = [
        {"from_size": 4, "to_size": 16, "shape": [1, 8], "calls": 30, "time_s": 0.03, "speedup": 0.5},
        {"from_size": 900, "to_size": 1600, "shape": [32, 40], "calls": 10, "time_s": 0.27, "speedup": 3.0},
    ]
    for sizes in by_size:
        sizes["baseline_time_s"] = sizes["time_s"] * sizes["speedup"]
        if not is_paired:
            sizes |= {"baseline_time_s": None, "speedup": None}
    figures = {"time_s": 0.3, "calls": 40, "call_median_s": 0.00123, "call_p99_s": 0.0456, "by_size": by_size}
    if is_paired:
        figures |= {"speedup": 2.75, "verdict": "faster"}
    return figures


@pytest.fixture
def rows():
    write("calls.pt", "only its digest is read")
    store = store_sweep(
        *known("Scales"), "suite=replay", "verify.input=calls.pt", "precision=fp32,bf16", figures=replayed
    )
    return select(store, None).rows


def test_the_tables_have_the_total_the_percentiles_and_each_range(rows):
    assert "| 300 | 1.23 | 45.6 |" in command("show", "--format", "markdown").out
    out = command("show").out
    assert all(text in out for text in ("300 ms", "1.23 ms", "45.6 ms", "4-16", "0.50x", "900-1,600", "3.00x"))


def test_the_chart_has_a_point_in_the_middle_of_each_range(rows):
    panel = Panel("model", "replay", "cpu", rows, telemetry=lambda row: {}, history=lambda signature: [])
    (chart,) = replay_charts.speedup_by_size(panel)
    assert [(trace["x"], trace["y"]) for trace in chart.traces] == [([8, 1200], [0.5, 3.0])]
    assert not list(replay_charts.time_by_size(panel))
