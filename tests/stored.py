"""Sweeps whose records are written directly, and commands that read them. Nothing here starts a worker."""

import io
import shlex
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from bench_runner.cli.main import main
from bench_runner.config.planning.planner import plan_sweep
from bench_runner.store.parquet.collect import refresh
from bench_runner.store.record import Record, Result, now
from bench_runner.store.rows import planned_row
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep
from tests.harness import QUICK

ENVIRONMENT = {
    "device": "cpu",
    "device_name": "Some CPU",
    "hostname": "some-host",
    "cpu_count": 4,
    "python_version": "3.11.7",
    "torch_version": "2.13.0",
    "libraries": {"numpy": "2.4.6"},
}


class Output(NamedTuple):
    out: str
    err: str


def command(*words, code=0):
    """Runs a command that needs no worker in this process, and returns what it printed."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        returned = main([str(word) for word in words])
    assert returned == code, out.getvalue() + err.getvalue()
    return Output(out.getvalue(), err.getvalue())


def store_sweep(*overrides, figures=lambda row: {}, output_dir="outputs"):
    """Stores a sweep as if it had run, updates the parquet files, and returns the store with its warnings.

    An item takes 1/1024 s and 1 MiB. `figures` gives other values for a planned row, which may include a `status`
    and an `error`, or None for a benchmark that is not to have run.
    """
    store = Store(output_dir)
    plan = plan_sweep([*QUICK, *overrides])
    store.save_experiments(plan.experiments)
    sweep = Sweep.create(store.sweeps_dir, plan.experiments, plan.config.name, shlex.join(["bench-runner", *overrides]))
    with sweep.claimed():
        for position, experiment in enumerate(plan.experiments):
            rows = [planned_row(experiment, benchmark, sweep.id, position) for benchmark in experiment.benchmarks]
            results = [_result(row, figures(row)) for row in rows if figures(row) is not None]
            if results:
                run_id = store.start_run(experiment.signature, sweep.id, position)
                record = Record(str(run_id), experiment.signature, experiment.plain, ENVIRONMENT, results)
                record.save(store.record_path(experiment.signature, run_id))
    refresh(store)
    return store


def _result(row, figures):
    figures = dict(figures)
    status = figures.pop("status", "ok")
    error = figures.pop("error", None)
    if status != "ok":
        return Result(row["benchmark"], status, now(), error, values=figures)

    time_s = figures.get("time_s", row["batch_size"] / 1024)
    values = {
        "weights": "factory",
        "input_shape": [row["batch_size"], 4],
        "world_size": 1,
        "threads": 1,
        "time_s": time_s,
        "samples": 2,
        "processes": 1,
        "throughput": row["batch_size"] / time_s,
        "peak_memory_bytes": row["batch_size"] * 2**20,
        "host_memory_bytes": 2**28,
        "elapsed_s": 1.0,
    }
    samples = {"step": [0.9137 * time_s, 1.0863 * time_s]}
    if row["benchmark"] == "train":
        values |= {"forward_s": 0.25 * time_s, "backward_s": 0.75 * time_s}
        samples |= {"forward": [0.2 * time_s, 0.3 * time_s], "backward": [0.7 * time_s, 0.8 * time_s]}
    telemetry = {"cpu_load_percent": [[0.1, 40.0], [0.2, 60.0]]}
    return Result(row["benchmark"], status, now(), values=values | figures, samples=[samples], telemetry=telemetry)
