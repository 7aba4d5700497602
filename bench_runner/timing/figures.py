"""Turns what the timing processes gave into columns and warnings."""

import hashlib
import json
import statistics
from collections import Counter
from collections.abc import Sequence

from bench_runner.config.config import NOISE
from bench_runner.config.planning.model_sources import source_warnings
from bench_runner.core import units
from bench_runner.core.columns import Figures
from bench_runner.protocol import RUNTIME_NS
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.store.settings import is_untrained
from bench_runner.timing.alone import Process
from bench_runner.timing.growth import keeps_slowing
from bench_runner.timing.statistics import summarise_times

_WIDE_INTERVAL = 0.25
_AVERAGED = ("loader_s", "compute_s", "epoch_start_s", "loader_startup_s", "queued_time_s")


def fact_columns(facts: Figures) -> Figures:
    columns = dict(facts)
    if "source_files" in facts:
        columns["source_hash"] = hashlib.sha256(json.dumps(facts["source_files"]).encode()).hexdigest()[:12]
    return columns


def time_columns(subject: WorkerFactory, processes: Sequence[Process]) -> Figures:
    config, first = subject.config, processes[0]
    workload = first.prepared["workload"]
    centre = subject.centre
    values: Figures = summarise_times([process.seconds["step"] for process in processes], centre)
    step_s = values["time_s"]
    counters: Counter[str] = Counter()
    for process in processes:
        counters.update(process.counters)
    items = counters["items"] / values["samples"] if "items" in counters else workload["items"]
    values["warmup_steps"] = len(first.warm_up.seconds)
    values["throughput"] = items / step_s
    values["realtime_factor"] = (
        workload["audio_s"] / workload["items"] * items / step_s if "audio_s" in workload else None
    )
    if "tokens" in workload:
        values["tokens_per_s"] = workload["tokens"] / step_s
    for stage in first.seconds.keys() - {"step"}:
        values[f"{stage}_s"] = centre([s for process in processes for s in process.seconds[stage]])
    if not config.optimize.is_eager and subject.options.runs_model:
        settling = first.warm_up.seconds[: first.prepared["settling_steps"]]
        values["compile_s"] = first.prepared["wrap_s"] + sum(max(0.0, s - step_s) for s in settling)
    if RUNTIME_NS in counters:
        whole_s = sum(sum(process.seconds["step"]) for process in processes)
        values["runtime_share"] = min(1.0, counters.pop(RUNTIME_NS) / 1e9 / whole_s) if whole_s else None
    if config.precision.quantize and subject.options.runs_model:
        values["calibrated_on"] = config.sample_sources(subject.benchmark)[0]
    values |= subject.options.columns_for(step_s)
    values |= dict(counters) | first.figures
    values |= {name: statistics.fmean(p.figures[name] for p in processes) for name in _AVERAGED if name in values}
    if "queued_time_s" in values:
        values["queued_throughput"] = items / values["queued_time_s"]
    if not subject.reads_data:
        slows = keeps_slowing([process.seconds["step"] for process in processes])
        values["keeps_growing"] = slows or bool(values.get("memory_growth_bytes"))
    if "compute_s" in values:
        values |= _loader_verdict(values, workload["items"])
    if values.get("epoch_steps"):
        values |= {"epoch_s": values["epoch_start_s"] + values["epoch_steps"] * step_s, "epoch_kind": "projected"}
    return values


def _loader_verdict(values: Figures, batch_size: int) -> Figures:
    loader_s, compute_s = values["loader_s"], values["compute_s"]
    model_s = sum(values[f"{stage}_s"] for stage in ("forward", "backward", "optimizer"))
    rivals = {"compute": model_s, "transfer": values["transfer_s"], "augmentation": values["augment_s"]}
    is_starved = loader_s > compute_s + values["transfer_s"] or values["data_wait_s"] > model_s
    return {
        "compute_throughput": batch_size / compute_s,
        "loader_overhead": max(0.0, loader_s - compute_s) / compute_s,
        "bottleneck": "data" if is_starved else max(rivals, key=rivals.__getitem__),
    }


def warnings_of(subject: WorkerFactory, values: Figures, processes: Sequence[Process]) -> list[str]:
    warnings = [*processes[0].prepared["warnings"], *source_warnings(subject.config.plain())]
    if any(process.warm_up.is_cut_short for process in processes):
        warnings.append("Times were still falling when warm-up ended. Raise timing.warmup.")
    if values["processes"] > 1 and values["time_high_s"] - values["time_low_s"] > 2 * _WIDE_INTERVAL * values["time_s"]:
        warnings.append(
            "The time's interval is wider than 25% either way. Raise timing.processes, or quieten the machine."
        )
    if "time_limit_s" in values and (values["time_low_s"] or 0) < values["time_limit_s"] < (values["time_high_s"] or 0):
        warnings.append("The time limit lies within the time's interval, so another run could end on its other side.")
    if values.get("keeps_growing"):
        grown = values.get("memory_growth_bytes")
        how = f"Memory keeps growing, by {units.size(grown)} a step" if grown else "The time keeps growing"
        warnings.append(
            f"{how}, so the figures depend on how many steps ran, and there is no speed-up. "
            "Have the model clear or bound what it keeps between calls."
        )
    if values.get("output_has_infinity"):
        warnings.append("The output holds infinities. That is right only if the model means them, as a mask.")
    if values.get("skipped_steps"):
        warnings.append("Some timed steps skipped their update, and are quicker than a whole step.")
    if values.get("recompiles"):
        warnings.append("The model recompiled during the timed steps, which inflates the mean and the tail.")
    if values.get("recompile_limit_hit"):
        warnings.append("Part of the model ran eagerly, after reaching torch.compile's recompile limit.")
    if values.get("cuda_graph_skips"):
        warnings.append(f"{values['cuda_graph_skips']} of the compiled graphs ran without a CUDA graph.")
    if values.get("calibrated_on") == NOISE:
        warnings.append("int8 was calibrated only on noise, so it is never recommended. Give data or verify.input.")
    if "calibrated_on" in values and 2 * (types := values["layers_by_type"])["int8"] < sum(types.values()):
        warnings.append(f"Only {types['int8']} of its {sum(types.values())} layers compute in int8.")
    if values.get("cut_tracks"):
        warnings.append(f"{values['cut_tracks']} of the tracks were cut at suite.validate.max_length.")
    if subject.options.is_one_pass and is_untrained(values):
        warnings.append("The weights are untrained, so the quality means nothing. Give model.checkpoint.")
    return warnings
