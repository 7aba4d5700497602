"""Prints what `fit` predicts."""

from collections.abc import Iterator, Sequence

from rich.console import Console

from bench_runner.core import units
from bench_runner.devices.spec import kind_of
from bench_runner.memory.fit import Fit
from bench_runner.memory.prediction import MOST_BATCH
from bench_runner.report.console import say
from bench_runner.report.memory import parts_text


def print_fits(console: Console, fits: Sequence[Fit]) -> None:
    for fit in fits:
        sizes = f"batch_size={fit.batch_size}"
        if fit.chunk_size:
            sizes += f" chunk_size={fit.chunk_size}"
        say(console, f"{fit.model} {fit.benchmark} {sizes} {fit.setting} on {fit.device}", "bold")
        for line in _lines(fit):
            say(console, f"  {line}")
        for warning in fit.warnings:
            say(console, f"  Warning: {warning}", "yellow")
    left_out = dict.fromkeys(text for fit in fits for text in fit.leaves_out)
    if left_out:
        say(console, "There is no GPU here, so these are estimates from the CPU. They leave out:")
        for text in left_out:
            say(console, f"  - {text}")


def _range(low: int | None, high: int | None) -> str:
    return " to ".join(dict.fromkeys(units.size(size or 0) for size in (low, high)))


def _lines(fit: Fit) -> Iterator[str]:
    if fit.error:
        yield fit.error
        return
    word = "Estimated" if fit.is_estimate else "Predicted"
    yield f"{word} peak: {units.size(fit.predicted_bytes or 0)} ({_range(fit.low_bytes, fit.high_bytes)})"
    yield f"Of that: {parts_text(fit.parts)}."
    if "runtime" in fit.parts:
        yield "A runtime shows only its total, so this is rough, and its upper end a bound."
    if fit.track_bytes:
        yield f"The track and its stems take {units.size(fit.track_bytes)} more on the host. See suite.track.stream."
    if not fit.is_estimate:
        yield f"Beside its tensors, a probe's process held {units.size(fit.process_bytes or 0)} on the host."
    if fit.needed_high_bytes != fit.high_bytes:
        is_on_a_card = kind_of(fit.device).is_accelerator
        more = "With the allocator's cache and the context" if is_on_a_card else "Set against the limit"
        yield f"{more}: {_range(fit.needed_low_bytes, fit.needed_high_bytes)}."
    if fit.doubt:
        yield f"{fit.doubt} It may need far more."
    if fit.limit_bytes:
        yield f"Fits in {units.size(fit.limit_bytes)}: {fit.fits}. {_largest(fit)}"
        yield from _suggestions(fit)
    yield f"From {units.counted(len(fit.probes), 'probe')} at {_probed_sizes(fit)}."


def _suggestions(fit: Fit) -> Iterator[str]:
    """Yields the mixes that make a training batch fit, or else the one with the smallest peak."""
    verb = "is estimated to fit" if fit.is_estimate else "surely fits"
    if fit.would_fit:
        yield f"The whole batch {verb} with any of these, the cheapest first:"
    elif fit.smallest:
        yield f"No mix of precision, checkpointing and accumulation {verb}. The smallest peak:"
    suggestions = [fit.smallest] if fit.smallest else fit.would_fit
    width = max((len(suggestion.overrides) for suggestion in suggestions), default=0)
    for suggestion in suggestions:
        peak = f"{units.size(suggestion.predicted_bytes)} ({_range(suggestion.low_bytes, suggestion.high_bytes)})"
        yield f"  {suggestion.overrides or 'as it is':{width}}  {peak}"
    yield from fit.not_tried


def _probed_sizes(fit: Fit) -> str:
    batches = dict.fromkeys(str(probe["batch_size"]) for probe in fit.probes)
    chunks = dict.fromkeys(str(probe["chunk_size"]) for probe in fit.probes if probe["chunk_size"])
    sizes = f"batch_size={','.join(batches)}"
    if chunks:
        sizes += f" chunk_size={','.join(chunks)}"
    return sizes


def _largest(fit: Fit) -> str:
    verb = "is estimated to fit" if fit.is_estimate else "surely fits"
    if (fit.largest_batch or 0) >= MOST_BATCH:
        return "The batch size hardly changes its memory."
    if fit.largest_batch:
        return f"The largest batch that {verb} is {fit.largest_batch:,}."
    if fit.largest_chunk:
        return f"No batch {verb}. The smallest does with a length of {fit.largest_chunk}."
    return f"No batch {verb}."
