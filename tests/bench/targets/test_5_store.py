"""Reading a large store. Its records are copies of a real one, each with its own signature and times."""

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


@pytest.fixture
def add_sweep():
    run(*TINY, "suite=inference", "timing.processes=3", "output_dir=real")
    (path,) = Store("real").experiments_dir.glob("*/runs/*.json")
    real, store, chance, seeds = json.loads(path.read_text()), Store("outputs"), random.Random(0), iter(range(2**32))
    (result,) = real["results"]

    def add(count, is_repeat=False):
        configs = [real["config"] | {"seed": seed if is_repeat else next(seeds)} for seed in range(count)]
        sweep = Sweep.create(store.sweeps_dir, [Experiment(signature(one), one) for one in configs], None, "copies")
        with sweep.claimed():
            for position, one in enumerate(sweep.experiments):
                run_id = store.start_run(one.signature, sweep.id, position)
                samples = [{"step": [s * (1 + chance.random()) for s in own["step"]]} for own in result["samples"]]
                values = {k: v * (1 + chance.random()) if type(v) is float else v for k, v in result["values"].items()}
                own = {"run_id": str(run_id), "signature": one.signature, "config": one.plain}
                own["results"] = [result | {"samples": samples, "values": values}]
                store.record_path(one.signature, run_id).write_text(json.dumps(real | own))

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


def test_many_sweeps(row, add_sweep):
    def within(what, cost, seconds):
        row(what, cost, f"{seconds} s, 1 GiB", cost.seconds <= seconds and cost.peak_mib < 1024)

    for _ in range(RUNS // 10_000):
        add_sweep(1000)
    tenth = from_nothing(RUNS // 10)
    for _ in range(9 * RUNS // 10_000):
        add_sweep(1000)
    whole, runs = from_nothing(RUNS), iter(range(RUNS + 1, 2 * RUNS))
    within(f"`collect` of {RUNS:,} runs from nothing, in sweeps of 1,000", whole, 10)
    growth(row, f"The same, against {RUNS // 10:,} runs", tenth, whole)
    within("`show` of a sweep in that store", shown := median_of(3, lambda: run("show")), 2)
    status = median_of(5, lambda: run("status"))
    assert "1,000 ok" in shown.out and "1,000 ok" in status.out
    row("`status` of it", status, "0.5 s", status.seconds <= 0.5)
    within("`collect` after one new run", median_of(3, lambda: add_sweep(1) or collect(next(runs))), 3)


@pytest.mark.parametrize("is_repeat", [True, False], ids=["repeats", "distinct"])
def test_two_thousand_sweeps(row, add_sweep, is_repeat):
    for _ in range(RUNS // 50):
        add_sweep(50, is_repeat)
    store = f"{RUNS // 50:,} {'repeats of a sweep' if is_repeat else 'different sweeps'} of 50"
    whole = from_nothing(RUNS)
    row(f"`collect` from nothing of {store}", whole, "10 s, 1 GiB", whole.seconds <= 10 and whole.peak_mib < 1024)
    sweep = Store("outputs").sweeps()[RUNS // 100]
    commands = {
        "`list`": (["list"], "50 ok", RUNS // 50),
        "`show SWEEP`": (["show", sweep.id], "50 ok", 1),
        "`history`": (["history", sweep.experiments[0].signature], f" {RUNS // 50 if is_repeat else 1} ", 1),
    }
    for name, (words, text, count) in commands.items():
        cost = median_of(3, lambda words=words: run(*words))
        assert cost.out.count(text) == count
        row(f"{name} there", cost, "2 s", cost.seconds <= 2)
    loaded = cost_of(sys.executable, "-c", "import bench_runner; print(len(bench_runner.load()))")
    assert int(loaded.out) == RUNS
    row("`load()` there", loaded)


def test_one_sweep(row, add_sweep):
    add_sweep(RUNS)
    cost = from_nothing(RUNS)
    row(f"`collect` of {RUNS:,} runs in one sweep", cost, "30 s, 1 GiB", cost.seconds <= 30 and cost.peak_mib < 1024)
