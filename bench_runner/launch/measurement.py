"""Measures one benchmark of one experiment: its time and memory alone, then against the baseline."""

import hashlib
import json
import statistics
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

from bench_runner.errors import UsageError
from bench_runner.experiment.baseline import is_baseline, is_out_of_the_box
from bench_runner.experiment.config import Config
from bench_runner.experiment.pins import check_pinned_files
from bench_runner.experiment.sources import source_warnings
from bench_runner.launch import sampling
from bench_runner.launch.diagnosis import diagnose
from bench_runner.launch.speedup import measure_speedup
from bench_runner.launch.subject import Site, Subject
from bench_runner.launch.verification import verify
from bench_runner.launch.workers import Worker, WorkerFailed
from bench_runner.results.record import Result, now
from bench_runner.results.statistics import summarise_times
from bench_runner.status import Status

_WIDE_INTERVAL = 0.25


@dataclass
class _Process:
    """What one timing process gave."""

    prepared: dict[str, Any]
    warm_up: sampling.WarmUp
    seconds: dict[str, list[float]] = field(default_factory=dict)
    counters: dict[str, int] = field(default_factory=dict)
    problem: str | None = None
    figures: dict[str, Any] = field(default_factory=dict)

    def take(self, worker: Worker, count: int) -> list[float]:
        reply = worker.call("sample", count=count)
        for stage, seconds in reply["seconds"].items():
            self.seconds.setdefault(stage, []).extend(seconds)
        for name, grown in reply["counters"].items():
            self.counters[name] = self.counters.get(name, 0) + grown
        return list(reply["seconds"]["step"])


def measure(config: Config, benchmark: str, site: Site) -> Result:
    started_at = now()
    facts: dict[str, Any] = {}
    with Subject(config, benchmark, site) as subject:
        try:
            check_pinned_files(config.tree())
            result = _compared(subject, _alone(subject, facts, started_at))
            check_pinned_files(config.tree())  # A training run may have overwritten the checkpoint meanwhile.
        except UsageError as refusal:
            result = Result(benchmark, Status.ERROR, started_at, str(refusal))
        except WorkerFailed as failure:
            status, error = failure.status, str(failure)
            if status == Status.ERROR and not facts:
                status, error = diagnose(subject, error)
            result = Result(benchmark, status, started_at, error, _fact_columns(facts))
    site.note(f"{benchmark}: {result.status}" + (f": {result.error}" if result.error else ""))
    result.values.update(elapsed_s=site.deadline.elapsed_s, is_baseline=is_baseline(config, benchmark))
    return result


def _alone(subject: Subject, facts: dict[str, Any], started_at: str) -> Result:
    """Time and memory come from processes that have the device to themselves."""
    processes = _time(subject, facts)
    with subject.worker("memory") as worker:
        memory = worker.call("memory", **subject.request)
    values = _fact_columns(facts) | _time_columns(subject.config, processes) | memory
    problem = next((process.problem for process in processes if process.problem), None)
    if not problem and values.get("skipped_steps") == values["samples"]:
        problem = "The gradients overflowed in every step, so no update ran. Lower suite.train.loss_scale."
    status, warnings = Status.MISMATCH if problem else Status.OK, _warnings(subject.config, values, processes)
    samples = [process.seconds for process in processes]
    return Result(subject.benchmark, status, started_at, problem, values, warnings, samples)


def _compared(subject: Subject, result: Result) -> Result:
    """Adds the verification and the speed-up."""
    config, differs = subject.config, not is_baseline(subject.config, subject.benchmark)
    if result.status != Status.OK:
        return result
    if config.verify.enabled and (differs or not is_out_of_the_box(config)):
        verification = verify(subject, result.values["weights"])
        result.values.update(verification.values)
        result.warnings.extend(filter(None, [verification.warning]))
        if verification.problem:
            result = replace(result, status=Status.MISMATCH, error=verification.problem)
    if config.baseline.enabled and differs:
        speedup = measure_speedup(subject, result.values)
        result.values.update(speedup.values)
        result.warnings.extend(filter(None, [speedup.warning]))
        samples = [(alone or {}) | (paired or {}) for alone, paired in zip_longest(result.samples, speedup.samples)]
        result = replace(result, samples=samples)
    return result


def _time(subject: Subject, facts: dict[str, Any]) -> list[_Process]:
    """Fills in `facts` as soon as the first step has run."""
    timing, is_compiled = subject.config.timing, subject.is_compiled
    processes: list[_Process] = []
    while sampling.wants_process([process.seconds["step"] for process in processes], timing, is_compiled):
        with subject.worker(f"timing process {len(processes)}") as worker:
            prepared = worker.call("prepare", **subject.request)
            if facts and facts["source_files"] != prepared["facts"]["source_files"]:
                raise WorkerFailed(Status.ERROR, "The model's source was edited while it was being measured.")
            facts.update(prepared["facts"])
            count = len(processes[0].seconds["step"]) if processes else None
            processes.append(_sample(worker, subject.config, prepared, count))
            if subject.config.save_artifact and len(processes) == 1:
                stem = f"{subject.site.log.with_suffix('')}.{subject.benchmark}"
                facts["artifact"] = worker.call("save_artifact", stem=stem)
    return processes


def _sample(worker: Worker, config: Config, prepared: dict[str, Any], count: int | None) -> _Process:
    warm_up = sampling.warm_up(
        lambda steps: worker.call("sample", count=steps)["seconds"]["step"],
        config.timing,
        prepared["first_steps"],
        prepared["settling_steps"],
    )
    process = _Process(prepared, warm_up)
    if count is None:
        step_s = min(warm_up.seconds[-3:])
        sampling.sample(lambda steps: process.take(worker, steps), config.timing, step_s)
    else:
        process.take(worker, count)
    finished = worker.call("finish")
    process.problem = finished["problem"]
    process.figures = finished["figures"] | {"resident_memory_bytes": worker.call("resident_peak")}
    return process


def _fact_columns(facts: dict[str, Any]) -> dict[str, Any]:
    columns = {name: value for name, value in facts.items() if name not in ("items", "work", "audio_s", "warnings")}
    if "source_files" in facts:
        columns["source_hash"] = hashlib.sha256(json.dumps(facts["source_files"]).encode()).hexdigest()[:12]
    return columns


def _time_columns(config: Config, processes: list[_Process]) -> dict[str, Any]:
    first = processes[0]
    facts = first.prepared["facts"]
    values: dict[str, Any] = summarise_times([process.seconds["step"] for process in processes])
    step_s = values["time_s"]
    values["warmup_steps"] = len(first.warm_up.seconds)
    values["throughput"] = facts["items"] / step_s
    values["realtime_factor"] = facts["audio_s"] / step_s if "audio_s" in facts else None
    for stage in first.seconds.keys() - {"step"}:
        values[f"{stage}_s"] = statistics.median(s for process in processes for s in process.seconds[stage])
    if config.optimize.mode != "eager":
        settling = first.warm_up.seconds[: first.prepared["settling_steps"]]
        values["compile_s"] = first.prepared["wrap_s"] + sum(max(0.0, s - step_s) for s in settling)
    if config.suite.track and config.suite.track.time_limit_s and "track_s" in facts:
        limit_s = config.suite.track.time_limit_s
        values.update(time_limit_s=limit_s, time_limit_met=step_s <= limit_s, time_margin_s=limit_s - step_s)
    counters: Counter[str] = Counter()
    for process in processes:
        counters.update(process.counters)
    return values | counters | first.figures


def _warnings(config: Config, values: dict[str, Any], processes: list[_Process]) -> list[str]:
    warnings = [*processes[0].prepared["facts"].get("warnings", []), *source_warnings(config.tree())]
    if any(process.warm_up.is_cut_short for process in processes):
        warnings.append("Times were still falling when warm-up ended. Raise timing.warmup.")
    if values["processes"] > 1 and values["time_high_s"] - values["time_low_s"] > 2 * _WIDE_INTERVAL * values["time_s"]:
        warnings.append(
            "The time's interval is wider than 25% either way. Raise timing.processes, or quieten the machine."
        )
    if "time_limit_s" in values and (values["time_low_s"] or 0) < values["time_limit_s"] < (values["time_high_s"] or 0):
        warnings.append("The time limit lies within the time's interval, so another run could end on its other side.")
    if values.get("skipped_steps"):
        warnings.append("Some timed steps skipped their update, and are quicker than a whole step.")
    if values.get("recompiles"):
        warnings.append("The model recompiled during the timed steps, which inflates the mean and the tail.")
    if values.get("recompile_limit_hit"):
        warnings.append("Part of the model ran eagerly, after reaching torch.compile's recompile limit.")
    return warnings
