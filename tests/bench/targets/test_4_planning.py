"""A dry run composes, validates, signs, saves and lists every experiment."""

import shutil
from functools import partial

import pytest

from tests.bench.targets.commands import BENCH_RUNNER, ENVIRONMENT, cost_of, growth, median_of, run

pytestmark = pytest.mark.benchmark


def plan(count):
    grid = [f"batch_size=range(1,{count // 4 + 1})", "precision=fp32,amp_bf16", "optimize=default,compile"]
    cost = run("-m", *grid, "dry_run=true")
    assert len(cost.out.splitlines()) == count + 1
    shutil.rmtree("outputs")
    return cost


def test_planning(row):
    small, large = median_of(3, lambda: plan(1000)), plan(10_000)
    row("Planning 1,000 experiments", small, "2 s", small.seconds <= 2)
    row("Planning 10,000", large, "20 s", large.seconds <= 20)
    growth(row, "Planning 100,000", large, plan(100_000))


def test_help(row):
    cost = median_of(5, lambda: run("--help"))
    row("`--help`", cost, "0.5 s", cost.seconds <= 0.5)


def test_tab_completion(row):
    run("-m", "seed=range(1000)", "dry_run=true")
    lines = {
        "a command": "rep",
        "a group's option": "optimize=",
        "a key": "model=waveunet model.",
        "a signature": "show ",
    }
    for what, line in lines.items():
        environment = ENVIRONMENT | {"COMP_LINE": f"bench-runner {line}"}
        cost = median_of(5, partial(cost_of, *BENCH_RUNNER, "-sc", "query=bash", env=environment))
        assert cost.out
        row(f"Tab completion of {what}", cost, "0.3 s", cost.seconds <= 0.3)
