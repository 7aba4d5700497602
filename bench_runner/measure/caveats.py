"""The warnings of a measured row: what a user should know before relying on its figures."""

from collections.abc import Iterator, Sequence

from bench_runner.config.config import NOISE
from bench_runner.config.planning.model_sources import source_warnings
from bench_runner.core import units
from bench_runner.core.columns import Figures
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.store.settings import is_untrained
from bench_runner.timing.process import Process

_WIDE_INTERVAL = 0.25  # either way


def warnings_of(factory: WorkerFactory, columns: Figures, processes: Sequence[Process]) -> list[str]:
    return [
        *processes[0].prepared["warnings"],
        *source_warnings(factory.config.plain()),
        *_about_the_time(columns, processes),
        *_about_the_steps(columns),
        *_about_the_quality(columns, is_validation=factory.options.is_one_pass),
    ]


def _about_the_time(columns: Figures, processes: Sequence[Process]) -> Iterator[str]:
    if any(process.warm_up.is_cut_short for process in processes):
        yield "Times were still falling when warm-up ended. Raise timing.warmup."
    low_s = columns["time_low_s"] or 0
    high_s = columns["time_high_s"] or 0
    if columns["processes"] > 1 and high_s - low_s > 2 * _WIDE_INTERVAL * columns["time_s"]:
        yield "The time's interval is wider than 25% either way. Raise timing.processes, or quieten the machine."
    if "time_limit_s" in columns and low_s < columns["time_limit_s"] < high_s:
        yield "The time limit lies within the time's interval, so another run could end on its other side."
    if columns.get("keeps_growing"):
        grown = columns.get("memory_growth_bytes")
        how = f"Memory keeps growing, by {units.size(grown)} a step" if grown else "The time keeps growing"
        yield (
            f"{how}, so the figures depend on how many steps ran, and there is no speed-up. "
            "Have the model clear or bound what it keeps between calls."
        )


def _about_the_steps(columns: Figures) -> Iterator[str]:
    if columns.get("fallback_reasons"):
        share = 1 - columns["fast_call_share"]
        yield f"{share:.0%} of the calls ran in the model's own code. {'. '.join(columns['fallback_reasons'])}."
    if columns.get("output_has_infinity"):
        yield "The output holds infinities. That is right only if the model means them, as a mask."
    if columns.get("skipped_steps"):
        yield "Some timed steps skipped their update, and are quicker than a whole step."
    if columns.get("recompiles"):
        yield "The model recompiled during the timed steps, which inflates the mean and the tail."
    if columns.get("recompile_limit_hit"):
        yield "Part of the model ran eagerly, after reaching torch.compile's recompile limit."
    if columns.get("cuda_graph_skips"):
        yield f"{columns['cuda_graph_skips']} of the compiled graphs ran without a CUDA graph."


def _about_the_quality(columns: Figures, is_validation: bool) -> Iterator[str]:
    if columns.get("calibrated_on") == NOISE:
        yield "int8 was calibrated only on noise, so it is never recommended. Give data or verify.input."
    if "calibrated_on" in columns:
        in_int8 = sum(count for name, count in columns["layers_by_type"].items() if name.startswith("int8"))
        layers = sum(columns["layers_by_type"].values())
        if 2 * in_int8 < layers:
            yield f"Only {in_int8} of its {layers} layers compute in int8."
    if columns.get("cut_tracks"):
        yield f"{columns['cut_tracks']} of the tracks were cut at suite.validate.max_length."
    if is_validation and is_untrained(columns):
        yield "The weights are untrained, so the quality means nothing. Give model.checkpoint."
