"""Whole passes over a data set: the epochs of `pipeline`, and `validate`."""

import statistics
from typing import TypedDict

from bench_runner.benchmarks.spec import PipelineSpec
from bench_runner.benchmarks.validation_figures import quality_columns
from bench_runner.core import units
from bench_runner.core.columns import Figures
from bench_runner.protocol import Requests
from bench_runner.run.workers.client import Client
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Status
from bench_runner.timing.process import Process, describe_progress, prepare, warm_up
from bench_runner.timing.telemetry import Telemetry

_REPORT_EVERY_S = 1.0


class Epoch(TypedDict):
    """An entry of the `by_epoch` column."""

    steps: int
    items: int
    time_s: float
    loss: float  # the mean over its steps
    is_whole: bool  # whether it reached the end of the data, and not `max_steps`


def run_epochs(factory: WorkerFactory, options: PipelineSpec, step_s: float) -> tuple[Figures, str | None]:
    """Trains from the start in a process of its own. Returns columns, and why the result is wrong if it is."""
    assert options.epochs is not None
    epochs = []
    with factory.worker("epochs") as worker:
        prepared = worker.call(Requests.prepare, factory.build)
        worker.call(Requests.sample, count=prepared["settling_steps"] - 1)
        for number in range(options.epochs):
            epoch = _run_epoch(factory, worker, number, options, stride=_steps_between_reports(step_s))
            epochs.append(epoch)
            line = f"epoch {number + 1}/{options.epochs}: loss {epoch['loss']:.4g}, {units.seconds(epoch['time_s'])}"
            factory.context.note(line)
        finished = worker.call(Requests.finish)

    columns = {name: finished["figures"].get(name) for name in ("gradient_norm", "quantized_size_bytes")}
    if not finished["problem"]:
        columns["by_epoch"] = epochs
        columns["loss"] = epochs[-1]["loss"]
    if all(epoch["is_whole"] for epoch in epochs):
        steady = epochs[1:] or epochs  # The first starts the loader's workers, which may then persist.
        columns["epoch_s"] = statistics.median(epoch["time_s"] for epoch in steady)
        columns["epoch_kind"] = "measured"
        columns["epoch_steps"] = epochs[-1]["steps"]
    return columns, finished["problem"]


def _run_epoch(factory: WorkerFactory, worker: Client, number: int, options: PipelineSpec, stride: int) -> Epoch:
    """Takes one epoch's steps, `stride` at a time."""
    planned = worker.call(Requests.begin_epoch, number=number)
    most = min((limit for limit in (planned, options.max_steps) if limit), default=None)
    steps = 0
    items = 0
    spent_s = 0.0
    loss_sum = 0.0
    has_ended = False
    while not has_ended and steps != most:
        asked = stride
        if most is not None:
            asked = min(stride, most - steps)
        reply = worker.call(Requests.sample, count=asked)
        seconds = reply["seconds"]["step"]
        steps += len(seconds)
        items += reply["counters"]["items"]
        spent_s += sum(seconds)
        loss_sum += (reply["loss"] or 0) * len(seconds)
        has_ended = len(seconds) < asked
        where = f"epoch {number + 1}/{options.epochs}, {_step_of(steps, most)}"
        factory.context.report(f"{where}, {describe_progress(reply)}")
    is_whole = has_ended or steps == planned
    return Epoch(steps=steps, items=items, time_s=spent_s, loss=loss_sum / max(1, steps), is_whole=is_whole)


def run_validation(factory: WorkerFactory, facts: Figures, telemetry: Telemetry) -> list[Process]:
    """Makes one pass, unless timing.processes asks for more. The steps of all ranks count as one process's."""
    timing = factory.config.timing
    processes = []
    passes = 1 if timing.processes == "auto" else timing.processes
    for number in range(passes):
        with factory.worker(f"pass {number}") as worker:
            prepared = prepare(factory, worker, facts)
            process = Process(prepared, warm_up(worker, prepared, timing))
            with telemetry.measuring(worker.pids):
                spent_s = _run_pass(factory, worker, process)
            finished = worker.call_each(Requests.finish)
            process.figures = worker.call(Requests.host_memory)

        tallies = [reply["figures"].pop("tally") for reply in finished]
        process.problem = next((reply["problem"] for reply in finished if reply["problem"]), None)
        process.figures |= finished[0]["figures"]
        if not process.problem:
            process.figures |= quality_columns(tallies)
        items = sum(tally.get("items", 0) for tally in tallies)
        audio_s = sum(tally.get("audio_s", 0) for tally in tallies)
        process.figures |= {
            "items": int(items),
            "validation_s": spent_s,
            "throughput": items / spent_s,
            "realtime_factor": audio_s / spent_s or None,
        }
        processes.append(process)
    return processes


def _run_pass(factory: WorkerFactory, worker: Client, process: Process) -> float:
    """Takes steps until every rank is at the end of its data. Returns the timed seconds of the slowest rank."""
    planned = process.prepared["work_sizes"].get("steps")
    spent_s = [0.0] * factory.ranks
    stride = 1
    steps = 0
    while True:
        replies = worker.call_each(Requests.sample, count=stride)
        if not any(reply["seconds"]["step"] for reply in replies):
            break
        for rank, reply in enumerate(replies):
            spent_s[rank] += sum(process.add(reply))
        steps += len(replies[0]["seconds"]["step"])
        stride = min(2 * stride, _steps_between_reports(process.seconds["step"][-1]))
        factory.context.report(f"{_step_of(steps, planned)}, {describe_progress(replies[0])}")
    if not any(spent_s):
        raise WorkerFailed(Status.ERROR, "The data set gave nothing to validate on.")
    return max(spent_s)


def _steps_between_reports(step_s: float) -> int:
    return max(1, int(_REPORT_EVERY_S / max(step_s, 1e-6)))


def _step_of(step: int, total: int | None) -> str:
    return f"step {step}/{total}" if total else f"step {step}"
