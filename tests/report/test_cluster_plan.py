"""The plan of a cluster run, from stored sweeps over `world_size`."""

from pathlib import Path

import pytest

from bench_runner.report.cluster_plan import cluster_plan
from bench_runner.store.rows import sweep_rows
from tests.harness import known
from tests.stored import command, store_sweep

pytestmark = pytest.mark.quick

PIPELINE = [*known("Scales"), "suite=pipeline", "batch_size=64"]


def figures(row, **changes):
    """A step takes 1 s on one rank, and 0.125 s more than its share on several. An epoch has 6,400 items."""
    ranks = row["config"]["world_size"]
    time_s = row["batch_size"] / 64 / ranks
    scaling = {}
    if ranks > 1:
        time_s += 0.125
        scaling = {"scaling_efficiency": 0.8, "communication_share": 0.15}
    steps = 6400 // row["batch_size"]
    epoch = {"epoch_steps": steps, "epoch_s": 36 * steps * time_s, "epoch_gpu_hours": ranks * steps * time_s / 100}
    loader = {"data_wait_s": 0.0, "bottleneck": "compute", "compute_throughput": 64.0}
    return {"world_size": ranks, "time_s": time_s} | scaling | epoch | loader | changes


def plan_of(*overrides, figures=figures):
    store = store_sweep(*PIPELINE, *overrides, figures=figures)
    return cluster_plan(sweep_rows(store, store.sweeps()[-1]))


def cells(plan, *headings):
    fields = {field.heading: field for field in plan.fields}
    return [[fields[heading].text(row) for heading in headings] for row in plan.rows]


def test_the_terminal_and_the_page_have_the_plan():
    plan = plan_of("world_size=2,1")
    expected = [["1", "1.00x", "100%", "0%", "1.00", "1.00"], ["2", "1.60x", "80%", "15%", "0.625", "1.25"]]
    assert cells(plan, "ranks", "gain", "scaling", "communication", "hours", "GPU hours") == expected
    assert ["80%", "15%", "100", "0.625", "1.25"] in [line.split()[-5:] for line in command("show").out.splitlines()]
    command("report", "--out", "page.html")
    assert '<td class="number">0.625</td><td class="number">1.25</td>' in Path("page.html").read_text()


def test_each_other_setting_is_a_series_from_its_own_fewest_ranks():
    def last_fails(row):
        if (row["batch_size"], row["config"]["world_size"]) == (128, 4):
            return {"status": "oom", "error": "full"}
        return figures(row)

    plan = plan_of("world_size=2,4", "batch_size=64,128", figures=last_fails)
    assert cells(plan, "batch", "ranks", "status", "gain", "scaling") == [
        ["64", "2", "", "1.00x", "80%"],
        ["64", "4", "", "1.67x", "80%"],
        ["128", "2", "", "", "80%"],
        ["128", "4", "oom", "", ""],
    ]


def test_one_size_is_no_plan():
    assert plan_of("world_size=2", "batch_size=64,128") is None


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        (lambda ranks: {"epoch_s": None, "epoch_steps": None, "epoch_gpu_hours": None}, "__len__"),
        (lambda ranks: {"epoch_steps": 100 * ranks}, "not divided"),
        (lambda ranks: {"ranks_share_cores": ranks > 1}, "world_size=2 "),
        (lambda ranks: {"cpu_shared": True}, "Another program"),
        (lambda ranks: {"gpu_shared": True}, "Another process"),
    ],
)
def test_it_says_what_is_missing_or_misleading(changes, word):
    usual = plan_of("world_size=1,2").notes
    changed = plan_of("world_size=1,2", figures=lambda row: figures(row, **changes(row["config"]["world_size"])))
    (note,) = set(changed.notes) - set(usual)
    assert word in note
