"""Times a benchmark in fresh processes that have the device to themselves."""

import math
import statistics
from collections.abc import Callable, Sequence

from bench_runner.config.config import Timing
from bench_runner.core.columns import Figures
from bench_runner.memory.peak import columns_of, measures_memory_first
from bench_runner.protocol import RUNTIME_NS, FirstStepReport, Peak, Requests
from bench_runner.run.workers.client import Client
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.timing import sampling
from bench_runner.timing.call_timer import CallTimer, Effort, time_passes
from bench_runner.timing.process import Process, describe_progress, in_rounds, prepare, warm_up
from bench_runner.timing.telemetry import Telemetry

_WATCHED_STEPS = 2
_LEAST_REPLAYING_S = 0.25


def time_alone(
    factory: WorkerFactory,
    facts: Figures,
    telemetry: Telemetry,
    after_first: Callable[[Client, float], None] | None = None,
) -> list[Process]:
    """Adds processes until the time is known well enough. Fills in `facts` as soon as the first step has run.

    `after_first` gets the first worker once that has given all its figures, with the seconds of its step.
    """
    # Each process of these compiles again, starts a loader or ranks, or runs a whole job.
    is_costly = factory.is_compiled or factory.reads_data or factory.ranks > 1 or factory.options.is_whole_job
    processes: list[Process] = []
    while sampling.wants_process([process.seconds["step"] for process in processes], factory.config.timing, is_costly):
        number = len(processes)
        with factory.worker(f"timing process {number}", f"process {number + 1}, first step") as worker:
            processes.append(_time_process(factory, worker, processes, facts, telemetry))
            if number == 0 and factory.config.save_artifact:
                stem = f"{factory.context.log.with_suffix('')}.{factory.benchmark}"
                facts["artifact"] = worker.call(Requests.save_artifact, stem=stem)
            if number == 0 and after_first:
                after_first(worker, statistics.median(processes[0].seconds["step"]))
    return processes


def _time_process(
    factory: WorkerFactory, worker: Client, earlier: Sequence[Process], facts: Figures, telemetry: Telemetry
) -> Process:
    """Builds, warms up and samples in one worker. The first one also watches memory, where it can."""
    is_memory_probe = factory.config.is_memory_probe
    watches_memory = not earlier and _warm_up_can_give_memory(factory)
    # A loader's queue comes and goes, and ranks must all take the same steps.
    watches_growth = not (earlier or factory.reads_data or factory.ranks > 1 or is_memory_probe)
    samples_under_profiler = watches_memory and is_memory_probe

    prepared = prepare(factory, worker, facts, watches_memory)
    if watches_growth:
        worker.call(Requests.watch_growth)
    peak = Peak(columns={}, seconds=[])
    if watches_memory:
        peak = worker.call(Requests.peak)
    if not samples_under_profiler:
        prepared["first_steps"] += peak["seconds"]

    factory.begin_phase(f"process {len(earlier) + 1}, warming up")
    if factory.options.replays_calls:
        process = _time_calls(factory, worker, prepared, len(earlier), telemetry)
    else:
        process = Process(prepared, warm_up(worker, prepared, _timing_of_warm_up(factory, prepared)))
        factory.begin_phase(f"process {len(earlier) + 1}, timing")
        if samples_under_profiler:
            process.seconds["step"] = peak["seconds"]
            prepared["warnings"].append("It is a probe of memory. Its one step ran under the profiler, and reads slow.")
        else:
            count = len(earlier[0].seconds["step"]) if earlier else None
            with telemetry.measuring(worker.pids):
                _sample(factory, worker, process, count)

    finished = worker.call(Requests.finish)
    process.problem = finished["problem"]
    process.figures = finished["figures"] | columns_of(factory, peak)
    process.figures |= worker.call(Requests.host_memory)
    if watches_growth:
        process.figures["memory_growth_bytes"] = worker.call(Requests.growth)
    queued_s = worker.call(Requests.time_with_full_queue, step_s=statistics.median(process.seconds["step"]))
    if queued_s:
        process.figures["queued_time_s"] = queued_s
    process.figures |= worker.call(Requests.parts_alone)
    return process


def _time_calls(
    factory: WorkerFactory, worker: Client, prepared: FirstStepReport, number: int, telemetry: Telemetry
) -> Process:
    """Warms up and times a replay, call by call."""
    config = factory.config
    timer = CallTimer(worker, prepared, config.timing)
    factory.begin_phase(f"process {number + 1}, timing")
    effort = Effort(_LEAST_REPLAYING_S, config.timing.budget_s / sampling.BUDGET_SHARES, bool(config.verify.stage))
    with telemetry.measuring(worker.pids):
        time_passes([timer], number, config.timing, effort)
    totals = timer.pass_times()
    counters = dict(timer.counters)
    if RUNTIME_NS in counters and timer.spent_s:  # It is of the calls that ran, and is to be of the passes.
        counters[RUNTIME_NS] = round(counters[RUNTIME_NS] * sum(totals) / timer.spent_s)
    prepared["wrap_s"] += timer.recompiling_s
    return Process(prepared, timer.warm_up, {"step": totals}, counters, call_times=timer.times)


def _warm_up_can_give_memory(factory: WorkerFactory) -> bool:
    """Whether a step of the warm-up can measure the peak, which saves building the model once more.

    A watch would slow compiling, and misses a loader's workers.
    """
    config = factory.config
    warmup = config.timing.warmup
    is_plain = config.optimize.is_eager and not (factory.reads_data or config.precision.quantize)
    is_long_enough = warmup == "auto" or warmup > _WATCHED_STEPS or config.is_memory_probe
    is_long_enough |= factory.options.replays_calls  # whose watched step is one call
    return is_plain and is_long_enough and not measures_memory_first(factory)


def _timing_of_warm_up(factory: WorkerFactory, prepared: FirstStepReport) -> Timing:
    """A whole job that outlasts the budget has warmed the model up many times over, so its first step is enough."""
    timing = factory.config.timing
    is_eager_job = factory.options.is_whole_job and factory.config.optimize.is_eager
    if is_eager_job and timing.warmup == "auto" and prepared["first_steps"][-1] > timing.budget_s:
        return timing.model_copy(update={"warmup": 1})
    return timing


def _sample(factory: WorkerFactory, worker: Client, process: Process, count: int | None) -> None:
    """Takes the timed steps. `count` is what the first process took: the others take as many, to weigh the same."""
    timing = factory.config.timing
    round_size = process.prepared["work_sizes"]["round"]
    most_steps = factory.options.most_steps

    def take(rounds: int) -> list[float]:
        reply = worker.call(Requests.sample, count=rounds * round_size)
        if factory.reads_data:
            factory.context.report(describe_progress(reply))
        return in_rounds(process.add(reply), round_size)

    if count is None and timing.iterations != "auto":
        count = min(timing.iterations, most_steps or timing.iterations)
    if count is not None:
        take(math.ceil(count / round_size))
        return

    step_s = process.warm_up.step_s
    if factory.reads_data and (most_steps or math.inf) > round_size:
        step_s = take(1)[0]  # After the queue is drained, a loader may be slower than it was in the warm-up.
    most_rounds = None
    if most_steps:
        most_rounds = math.ceil((most_steps - len(process.seconds.get("step", ()))) / round_size)
    sampling.sample(take, timing, step_s, round_size, most_rounds)
