"""Reading a large store. Its records are copies of a real one, each with its own signature and times."""

import itertools
import json
import os
import random
import shutil
import sys

import pyarrow.parquet
import pytest

from bench_runner.config.experiment import Experiment
from bench_runner.config.signature import signature
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep
from tests.bench.targets.commands import TINY, cost_of, growth, median_of, run

pytestmark = pytest.mark.benchmark

RUNS = int(os.environ.get("RUNS", 100_000))
FROM_NOTHING_S = 40  # for 100,000 runs


@pytest.fixture
def add_sweep():
    run(*TINY, "suite=inference", "timing.processes=3", "output_dir=real")
    (path,) = Store("real").experiments_dir.glob("*/runs/*.json")
    real = json.loads(path.read_text())
    store = Store("outputs")
    chance = random.Random(0)
    seeds = itertools.count()
    (result,) = real["results"]

    def varied(value):
        return value * (1 + chance.random()) if type(value) is float else value

    def add(count, is_repeat=False):
        configs = [real["config"] | {"seed": seed if is_repeat else next(seeds)} for seed in range(count)]
        experiments = [Experiment(signature(config), config) for config in configs]
        sweep = Sweep.create(store.sweeps_dir, experiments, None, "copies")
        with sweep.claimed():
            for position, experiment in enumerate(experiments):
                run_id = store.start_run(experiment.signature, sweep.id, position)
                samples = [{"step": list(map(varied, process["step"]))} for process in result["samples"]]
                values = {name: varied(value) for name, value in result["values"].items()}
                copy = real | {
                    "run_id": str(run_id),
                    "signature": experiment.signature,
                    "config": experiment.plain,
                    "results": [result | {"samples": samples, "values": values}],
                }
                store.record_path(experiment.signature, run_id).write_text(json.dumps(copy))

    yield add
    shutil.rmtree("outputs")


def collect(runs):
    os.sync()  # or writing the records out would be timed too
    cost = run("collect")
    counts = [pyarrow.parquet.read_metadata(f"outputs/{name}.parquet").num_rows for name in ("results", "samples")]
    assert counts == [runs, 60 * runs]
    return cost


def from_nothing(runs):
    for path in Store("outputs").root.glob("*.parquet"):
        path.unlink()
    return collect(runs)


def within(row, what, cost, seconds):
    row(what, cost, f"{seconds} s, 1 GiB", cost.seconds <= seconds and cost.peak_mib < 1024)


def test_many_sweeps(row, add_sweep):
    for _ in range(RUNS // 10_000):
        add_sweep(1000)
    tenth = from_nothing(RUNS // 10)
    for _ in range(9 * RUNS // 10_000):
        add_sweep(1000)
    whole = from_nothing(RUNS)
    within(row, f"`collect` of {RUNS:,} runs from nothing, in sweeps of 1,000", whole, FROM_NOTHING_S)
    growth(row, f"The same, against {RUNS // 10:,} runs", tenth, whole)
    shown = median_of(3, lambda: run("show"))
    within(row, "`show` of a sweep in that store", shown, 2)
    status = median_of(5, lambda: run("status"))
    assert "1,000 ok" in shown.out and "1,000 ok" in status.out
    row("`status` of it", status, "0.5 s", status.seconds <= 0.5)
    run_counts = itertools.count(RUNS + 1)

    def collect_one_more():
        add_sweep(1)
        return collect(next(run_counts))

    within(row, "`collect` after one new run", median_of(3, collect_one_more), 6)


@pytest.mark.parametrize("is_repeat", [True, False], ids=["repeats", "distinct"])
def test_two_thousand_sweeps(row, add_sweep, is_repeat):
    for _ in range(RUNS // 50):
        add_sweep(50, is_repeat)
    store = f"{RUNS // 50:,} {'repeats of a sweep' if is_repeat else 'different sweeps'} of 50"
    within(row, f"`collect` from nothing of {store}", from_nothing(RUNS), FROM_NOTHING_S)
    sweep = Store("outputs").sweeps()[RUNS // 100]
    commands = {
        "`list`": (["list"], "50 ok", RUNS // 50, 4),
        "`show SWEEP`": (["show", sweep.id], "50 ok", 1, 2),
        "`history`": (["history", sweep.experiments[0].signature], f" {RUNS // 50 if is_repeat else 1} ", 1, 2),
    }
    for name, (words, text, count, seconds) in commands.items():
        cost = median_of(3, lambda words=words: run(*words))
        assert cost.out.count(text) == count
        row(f"{name} there", cost, f"{seconds} s", cost.seconds <= seconds)
    loaded = cost_of(sys.executable, "-c", "import bench_runner; print(len(bench_runner.load()))")
    assert int(loaded.out) == RUNS
    row("`load()` there", loaded)


def test_one_sweep(row, add_sweep):
    add_sweep(RUNS)
    within(row, f"`collect` of {RUNS:,} runs in one sweep", from_nothing(RUNS), FROM_NOTHING_S)
