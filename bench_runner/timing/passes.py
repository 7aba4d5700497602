"""Whole passes over a data set: the epochs of `pipeline`, and `validate`."""

import statistics

from bench_runner.benchmarks.spec import PipelineSpec
from bench_runner.benchmarks.validation_figures import quality_columns
from bench_runner.core import units
from bench_runner.core.columns import Figures
from bench_runner.protocol import Requests
from bench_runner.run.workers.client import Client
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Status
from bench_runner.timing.alone import Process, describe_progress, prepare, steps_to_report, warm_up
from bench_runner.timing.telemetry import Telemetry


def run_epochs(subject: WorkerFactory, options: PipelineSpec, step_s: float) -> tuple[Figures, str | None]:
    """Trains from the start in a process of its own. Returns columns, and why the result is wrong if it is."""
    assert options.epochs is not None
    epochs = []
    with subject.worker("epochs") as worker:
        worker.call(Requests.sample, count=worker.call(Requests.prepare, subject.build)["settling_steps"] - 1)
        for number in range(options.epochs):
            epochs.append(epoch := _run_epoch(subject, worker, number, options, steps_to_report(step_s)))
            line = f"epoch {number + 1}/{options.epochs}: loss {epoch['loss']:.4g}, {units.seconds(epoch['time_s'])}"
            subject.site.note(line)
        finished = worker.call(Requests.finish)
    values = {name: finished["figures"].get(name) for name in ("gradient_norm", "quantized_size_bytes")}
    if not finished["problem"]:
        values |= {"by_epoch": epochs, "loss": epochs[-1]["loss"]}
    if all(epoch["is_whole"] for epoch in epochs):  # The first starts the workers, which may then persist.
        values |= {"epoch_s": statistics.median(e["time_s"] for e in epochs[1:] or epochs), "epoch_kind": "measured"}
        values["epoch_steps"] = epochs[-1]["steps"]
    return values, finished["problem"]


def _run_epoch(subject: WorkerFactory, worker: Client, number: int, options: PipelineSpec, stride: int) -> Figures:
    planned = worker.call(Requests.begin_epoch, number=number)
    most = min(filter(None, (planned, options.max_steps)), default=None)
    steps, items, seconds, losses, has_ended = 0, 0, 0.0, 0.0, False
    while not has_ended and steps != most:
        asked = stride if most is None else min(stride, most - steps)
        reply = worker.call(Requests.sample, count=asked)
        taken = reply["seconds"]["step"]
        steps, items, seconds = steps + len(taken), items + reply["counters"]["items"], seconds + sum(taken)
        losses, has_ended = losses + (reply["loss"] or 0) * len(taken), len(taken) < asked
        where = f"epoch {number + 1}/{options.epochs}, step {steps}" + (f"/{most}" if most else "")
        subject.site.report(f"{where}, {describe_progress(reply)}")
    is_whole = has_ended or steps == planned
    return {"steps": steps, "items": items, "time_s": seconds, "loss": losses / max(1, steps), "is_whole": is_whole}


def run_validation(subject: WorkerFactory, facts: Figures, telemetry: Telemetry) -> list[Process]:
    """One pass, unless timing.processes asks for more. The steps of all ranks count as one process's."""
    timing, processes = subject.config.timing, []
    for number in range(1 if timing.processes == "auto" else timing.processes):
        with subject.worker(f"pass {number}") as worker:
            prepared = prepare(subject, worker, facts)
            process = Process(prepared, warm_up(worker, prepared, timing))
            with telemetry.measuring(worker.pids):
                spent_s = _run_pass(subject, worker, process)
            finished = worker.call_each(Requests.finish)
            process.figures = worker.call(Requests.host_memory)
        tallies = [reply["figures"].pop("tally") for reply in finished]
        process.problem = next((reply["problem"] for reply in finished if reply["problem"]), None)
        items, audio_s = (sum(tally.get(name, 0) for tally in tallies) for name in ("items", "audio_s"))
        process.figures |= finished[0]["figures"] | ({} if process.problem else quality_columns(tallies))
        process.figures |= {"items": int(items), "validation_s": spent_s, "throughput": items / spent_s}
        process.figures["realtime_factor"] = audio_s / spent_s or None
        processes.append(process)
    return processes


def _run_pass(subject: WorkerFactory, worker: Client, process: Process) -> float:
    """Returns the timed seconds of the slowest rank."""
    spent_s, stride, planned = [0.0] * subject.ranks, 1, process.prepared["workload"].get("steps")
    done = 0
    while (replies := worker.call_each(Requests.sample, count=stride)) and any(
        one["seconds"]["step"] for one in replies
    ):
        spent_s = [before + sum(process.add(reply)) for before, reply in zip(spent_s, replies, strict=True)]
        done += len(replies[0]["seconds"]["step"])
        stride = min(2 * stride, steps_to_report(process.seconds["step"][-1]))
        subject.site.report(f"step {done}{f'/{planned}' if planned else ''}, {describe_progress(replies[0])}")
    if not any(spent_s):
        raise WorkerFailed(Status.ERROR, "The data set gave nothing to validate on.")
    return max(spent_s)
