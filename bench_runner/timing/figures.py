"""Turns what the timing processes gave into columns."""

import hashlib
import json
import statistics
from collections import Counter
from collections.abc import Sequence

from bench_runner.core.columns import Figures
from bench_runner.protocol import GENERATED, RUNTIME_NS, WorkSizes
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.timing.call_mix import CallMix
from bench_runner.timing.generation import token_columns
from bench_runner.timing.growth import keeps_slowing
from bench_runner.timing.process import Process
from bench_runner.timing.statistics import summarise_times

# Over the processes
_AVERAGED = ("loader_s", "compute_s", "epoch_start_s", "loader_startup_s", "queued_time_s", "first_token_s")


def fact_columns(facts: Figures) -> Figures:
    """Returns the facts that a worker gave of its benchmark, with the hash of the model's source."""
    columns = dict(facts)
    if "source_files" in facts:
        columns["source_hash"] = hashlib.sha256(json.dumps(facts["source_files"]).encode()).hexdigest()[:12]
    return columns


def time_columns(factory: WorkerFactory, processes: Sequence[Process]) -> Figures:
    """Returns the times and rates, with the counters and figures that the benchmark reported."""
    config = factory.config
    first = processes[0]
    sizes = first.prepared["work_sizes"]
    steps = [process.seconds["step"] for process in processes]
    counters: Counter[str] = Counter()
    for process in processes:
        counters.update(process.counters)

    columns: Figures = summarise_times(steps, factory.centre)
    step_s = settling_s = columns["time_s"]
    if "calls" in sizes:
        mix = CallMix(sizes["calls"])
        call_times = mix.typical_times(process.call_times for process in processes)
        columns |= _call_columns(mix, call_times, columns)
        step_s = columns["time_s"]
        settling_s = call_times[sizes["brief_call"]]
    items: float = sizes["items"]  # of a step
    if "items" in counters:  # Its steps differ in size.
        items = counters["items"] / columns["samples"]
    columns["warmup_steps"] = len(first.warm_up.seconds)
    columns |= _rate_columns(sizes, items, step_s)
    for stage in first.seconds.keys() - {"step"}:
        columns[f"{stage}_s"] = factory.centre([sample for process in processes for sample in process.seconds[stage]])
    if not config.optimize.is_eager and factory.options.runs_model:
        columns["compile_s"] = _compile_time_s(first, settling_s)
    if RUNTIME_NS in counters:
        in_runtime_s = counters.pop(RUNTIME_NS) / 1e9
        total_s = sum(sum(seconds) for seconds in steps)
        columns["runtime_share"] = min(1.0, in_runtime_s / total_s) if total_s else None
    if config.precision.quantize and factory.options.runs_model:
        columns["calibrated_on"] = config.sample_sources(factory.benchmark)[0]

    columns |= factory.options.columns_for(step_s)
    columns |= dict(counters) | first.figures
    for name in _AVERAGED:
        if name in first.figures:
            columns[name] = statistics.fmean(process.figures[name] for process in processes)
    if columns.pop(GENERATED, None):
        generated = [call for process in processes for call in process.figures[GENERATED]]
        columns |= token_columns(generated, call_times, columns["first_token_s"])
    elif "tokens" in sizes and "next_token_s" not in columns:
        columns["next_token_s"] = max(0.0, step_s - columns["first_token_s"]) / (sizes["tokens"] / items - 1)

    if "queued_time_s" in columns:
        columns["queued_throughput"] = items / columns["queued_time_s"]
    if not factory.reads_data:
        columns["keeps_growing"] = keeps_slowing(steps) or bool(columns.get("memory_growth_bytes"))
    if "compute_s" in columns:
        columns |= _bottleneck_columns(columns, sizes["items"])
    if columns.get("epoch_steps"):
        columns["epoch_s"] = columns["epoch_start_s"] + columns["epoch_steps"] * step_s
        columns["epoch_kind"] = "projected"
    return columns


def _call_columns(mix: CallMix, call_times: list[float], of_passes: Figures) -> Figures:
    """Returns a replay's columns. Its time is the sum of each call's median, which the passes' figures must enclose."""
    import numpy

    total_s = sum(call_times)
    columns: Figures = {
        "time_s": total_s,
        "call_median_s": statistics.median(call_times),
        "call_p99_s": float(numpy.percentile(call_times, 99)),
        "by_size": mix.by_size(call_times),
    }
    for name, enclosing in (("time_low_s", min), ("time_min_s", min), ("time_high_s", max), ("time_max_s", max)):
        if of_passes[name] is not None:
            columns[name] = enclosing(of_passes[name], total_s)
    return columns


def _rate_columns(sizes: WorkSizes, items: float, step_s: float) -> Figures:
    columns: Figures = {"throughput": items / step_s, "realtime_factor": None}
    if "audio_s" in sizes:
        columns["realtime_factor"] = sizes["audio_s"] / sizes["items"] * items / step_s
    if "tokens" in sizes:
        columns["tokens_per_s"] = sizes["tokens"] / step_s
    return columns


def _compile_time_s(process: Process, step_s: float) -> float:
    """Returns the time to wrap the model, and what its settling steps took beyond a usual step."""
    settling = process.warm_up.seconds[: process.prepared["settling_steps"]]
    return process.prepared["wrap_s"] + sum(max(0.0, seconds - step_s) for seconds in settling)


def _bottleneck_columns(columns: Figures, batch_size: int) -> Figures:
    """Says what holds a pipeline back, from the times of its parts."""
    loader_s = columns["loader_s"]
    compute_s = columns["compute_s"]
    model_s = sum(columns[f"{stage}_s"] for stage in ("forward", "backward", "optimizer"))
    stages = {"compute": model_s, "transfer": columns["transfer_s"], "augmentation": columns["augment_s"]}
    is_starved = loader_s > compute_s + columns["transfer_s"] or columns["data_wait_s"] > model_s
    return {
        "compute_throughput": batch_size / compute_s,
        "loader_overhead": max(0.0, loader_s - compute_s) / compute_s,
        "bottleneck": "data" if is_starved else max(stages, key=stages.__getitem__),
    }
