"""One timing process: how it is prepared and warmed up, and what it gave. Every way of timing starts with this."""

import statistics
from dataclasses import dataclass, field, replace

from bench_runner.config.config import Timing
from bench_runner.core import units
from bench_runner.core.columns import Figures
from bench_runner.protocol import FirstStepReport, Requests, SampleReply, Samples
from bench_runner.run.workers.client import Client
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Status
from bench_runner.timing import sampling
from bench_runner.timing.call_mix import CallTimes

_FACTS_OF_THE_FIRST = ("export_s", "export_reused", "quantize_s")  # The other processes find that work done.


@dataclass
class Process:
    """What one timing process gave."""

    prepared: FirstStepReport
    warm_up: sampling.WarmUp
    seconds: Samples = field(default_factory=dict)
    counters: dict[str, int] = field(default_factory=dict)
    problem: str | None = None  # why the benchmark's results cannot be right
    figures: Figures = field(default_factory=dict)
    call_times: CallTimes = field(default_factory=dict)  # in a replay

    def add(self, reply: SampleReply) -> list[float]:
        """Keeps the samples of a reply, and returns the seconds of its whole steps."""
        for stage, seconds in reply["seconds"].items():
            self.seconds.setdefault(stage, []).extend(seconds)
        for name, grown in reply["counters"].items():
            self.counters[name] = self.counters.get(name, 0) + grown
        return list(reply["seconds"]["step"])


def prepare(factory: WorkerFactory, worker: Client, facts: Figures, watches_memory: bool = False) -> FirstStepReport:
    """Has the worker build the benchmark and take its first step, and fills in `facts`."""
    prepared = worker.call(Requests.prepare, factory.build, watches_memory=watches_memory)
    if facts and facts["source_files"] != prepared["facts"]["source_files"]:
        raise WorkerFailed(Status.ERROR, "The model's source was edited while it was being measured.")
    of_the_first = {name: facts[name] for name in _FACTS_OF_THE_FIRST if name in facts}
    facts.update(prepared["facts"] | of_the_first)
    return prepared


def warm_up(worker: Client, prepared: FirstStepReport, timing: Timing) -> sampling.WarmUp:
    """Takes the untimed steps. That leaves a loader's queue drained, so take the timed steps at once."""
    round_size = prepared["work_sizes"]["round"] if timing.warmup == "auto" else 1
    steps = list(prepared["first_steps"])

    def take(rounds: int) -> list[float]:
        seconds = worker.call(Requests.sample, count=rounds * round_size)["seconds"]["step"]
        steps.extend(seconds)
        return in_rounds(seconds, round_size)

    warm = sampling.warm_up(take, timing, prepared["first_steps"], prepared["settling_steps"])
    worker.call(Requests.settle)
    return replace(warm, seconds=steps)


def in_rounds(seconds: list[float], round_size: int) -> list[float]:
    """Returns the mean step of each round. A loader's workers deliver together, so only that mean is steady."""
    if round_size == 1:
        return seconds
    return [statistics.fmean(seconds[start : start + round_size]) for start in range(0, len(seconds), round_size)]


def describe_progress(reply: SampleReply) -> str:
    """Returns the loss and the rate of some steps, for the progress line."""
    parts = []
    if reply["loss"] is not None:
        parts.append(f"loss {reply['loss']:.4g}")
    spent_s = sum(reply["seconds"]["step"])
    if spent_s and "items" in reply["counters"]:
        parts.append(f"{units.rate(reply['counters']['items'] / spent_s)} items/s")
    return ", ".join(parts)
