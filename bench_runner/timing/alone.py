"""Times a benchmark in fresh processes that have the device to themselves."""

import math
import statistics
from dataclasses import dataclass, field, replace

from bench_runner.config.config import Timing
from bench_runner.core import units
from bench_runner.core.columns import Figures
from bench_runner.memory.peak import columns_of, measures_memory_first
from bench_runner.protocol import Peak, Prepared, Requests, SampleReply, Samples
from bench_runner.run.workers.client import Client
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Status
from bench_runner.timing import sampling
from bench_runner.timing.telemetry import Telemetry

_REPORT_EVERY_S = 1.0
_WATCHED_STEPS = 2
_OF_THE_FIRST = ("export_s", "export_reused", "quantize_s")  # The other processes find that work done.


@dataclass
class Process:
    """What one timing process gave."""

    prepared: Prepared
    warm_up: sampling.WarmUp
    seconds: Samples = field(default_factory=dict)
    counters: dict[str, int] = field(default_factory=dict)
    problem: str | None = None
    figures: Figures = field(default_factory=dict)

    def add(self, reply: SampleReply) -> list[float]:
        for stage, seconds in reply["seconds"].items():
            self.seconds.setdefault(stage, []).extend(seconds)
        for name, grown in reply["counters"].items():
            self.counters[name] = self.counters.get(name, 0) + grown
        return list(reply["seconds"]["step"])


def in_rounds(seconds: list[float], size: int) -> list[float]:
    """A loader's workers deliver together, so only the mean over a round of them is steady."""
    return seconds if size == 1 else [statistics.fmean(seconds[at : at + size]) for at in range(0, len(seconds), size)]


def describe_progress(reply: SampleReply) -> str:
    seconds, loss = reply["seconds"]["step"], reply["loss"]
    words = [] if loss is None else [f"loss {loss:.4g}"]
    if sum(seconds) and "items" in reply["counters"]:
        words.append(f"{units.rate(reply['counters']['items'] / sum(seconds))} items/s")
    return ", ".join(words)


def steps_to_report(step_s: float) -> int:
    return max(1, int(_REPORT_EVERY_S / max(step_s, 1e-6)))


def prepare(subject: WorkerFactory, worker: Client, facts: Figures, watches_memory: bool = False) -> Prepared:
    """Fills in `facts` as soon as the first step has run."""
    prepared = worker.call(Requests.prepare, subject.build, watches_memory=watches_memory)
    if facts and facts["source_files"] != prepared["facts"]["source_files"]:
        raise WorkerFailed(Status.ERROR, "The model's source was edited while it was being measured.")
    facts.update(prepared["facts"] | {name: facts[name] for name in _OF_THE_FIRST if name in facts})
    return prepared


def warm_up(worker: Client, prepared: Prepared, timing: Timing) -> sampling.WarmUp:
    """Leaves a loader's queue drained, so take the timed steps at once."""
    size = prepared["workload"]["round"] if timing.warmup == "auto" else 1
    steps = list(prepared["first_steps"])

    def take(count: int) -> list[float]:
        steps.extend(seconds := worker.call(Requests.sample, count=count * size)["seconds"]["step"])
        return in_rounds(seconds, size)

    warm = sampling.warm_up(take, timing, prepared["first_steps"], prepared["settling_steps"])
    worker.call(Requests.settle)
    return replace(warm, seconds=steps)


def time_alone(subject: WorkerFactory, facts: Figures, telemetry: Telemetry) -> list[Process]:
    config, processes = subject.config, list[Process]()
    is_costly = subject.is_compiled or subject.reads_data or subject.ranks > 1 or subject.options.is_whole_job

    while sampling.wants_process([process.seconds["step"] for process in processes], config.timing, is_costly):
        with subject.worker(f"timing process {len(processes)}", f"process {len(processes) + 1}, first step") as worker:
            watches_memory = not processes and _warm_up_can_give_memory(subject)
            prepared = prepare(subject, worker, facts, watches_memory)
            # A loader's queue comes and goes, and ranks must all take the same steps.
            watches_growth = not processes and not subject.reads_data and subject.ranks == 1
            watches_growth &= not config.is_memory_probe
            if watches_growth:
                worker.call(Requests.watch_growth)
            peak = worker.call(Requests.peak) if watches_memory else Peak(columns={}, seconds=[])
            is_its_sample = watches_memory and config.is_memory_probe
            prepared["first_steps"] += [] if is_its_sample else peak["seconds"]
            subject.begin_phase(f"process {len(processes) + 1}, warming up")
            process = Process(prepared, warm_up(worker, prepared, _for_warming_up(subject, prepared)))
            subject.begin_phase(f"process {len(processes) + 1}, timing")
            if is_its_sample:
                process.seconds["step"] = peak["seconds"]
                prepared["warnings"].append(
                    "It is a probe of memory. Its one step ran under the profiler, and reads slow."
                )
            else:
                with telemetry.measuring(worker.pids):
                    _sample(subject, worker, process, len(processes[0].seconds["step"]) if processes else None)
            finished = worker.call(Requests.finish)
            process.problem = finished["problem"]
            process.figures = finished["figures"] | columns_of(subject, peak)
            process.figures |= worker.call(Requests.host_memory)
            if watches_growth:
                process.figures["memory_growth_bytes"] = worker.call(Requests.growth)
            if queued_s := worker.call(
                Requests.time_with_full_queue, step_s=statistics.median(process.seconds["step"])
            ):
                process.figures["queued_time_s"] = queued_s
            process.figures |= worker.call(Requests.parts_alone)
            processes.append(process)
            if config.save_artifact and len(processes) == 1:
                stem = f"{subject.site.log.with_suffix('')}.{subject.benchmark}"
                facts["artifact"] = worker.call(Requests.save_artifact, stem=stem)
    return processes


def _warm_up_can_give_memory(subject: WorkerFactory) -> bool:
    """That saves building the model once more. A watch would slow compiling, and misses a loader's workers."""
    config, warmup = subject.config, subject.config.timing.warmup
    is_plain = config.optimize.is_eager and not (subject.reads_data or config.precision.quantize)
    is_long_enough = warmup == "auto" or warmup > _WATCHED_STEPS or config.is_memory_probe
    return is_plain and is_long_enough and not measures_memory_first(subject)


def _for_warming_up(subject: WorkerFactory, prepared: Prepared) -> Timing:
    """A whole job that outlasts the budget has warmed the model up many times over."""
    timing = subject.config.timing
    is_warm = subject.options.is_whole_job and subject.config.optimize.is_eager and timing.warmup == "auto"
    return (
        timing.model_copy(update={"warmup": 1}) if is_warm and prepared["first_steps"][-1] > timing.budget_s else timing
    )


def _sample(subject: WorkerFactory, worker: Client, process: Process, count: int | None) -> None:
    """`count` is what the first process took. The others take as many, to weigh the same."""
    timing, size = subject.config.timing, process.prepared["workload"]["round"]
    most = subject.options.most_steps

    def take(rounds: int) -> list[float]:
        reply = worker.call(Requests.sample, count=rounds * size)
        if subject.reads_data:
            subject.site.report(describe_progress(reply))
        return in_rounds(process.add(reply), size)

    if count is None and timing.iterations == "auto":
        # After the queue is drained, a loader may be slower than it was in the warm-up.
        step_s = take(1)[0] if subject.reads_data and (most or math.inf) > size else process.warm_up.step_s
        most = most and most - len(process.seconds.get("step", ()))
        sampling.sample(take, timing, step_s, size, most and math.ceil(most / size))
    else:
        fixed = count or min(filter(None, (int(timing.iterations), most)))
        take(math.ceil(fixed / size))
