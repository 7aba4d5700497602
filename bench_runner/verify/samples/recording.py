"""Goes through a loader's first epochs in a worker, as a training run would, and records each sample."""

import math
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from bench_runner.benchmarks.loader import LoaderBenchmark
from bench_runner.data.batches import Batch
from bench_runner.data.contents import named_parts
from bench_runner.data.sources.spec import CustomData
from bench_runner.models.state import seed_everything
from bench_runner.protocol import PartFingerprint, RecordedEpoch, RecordedSample, SampleOrder
from bench_runner.verify.samples.fingerprints import fingerprints

_LAST_BATCHES = 2  # of an epoch that is recorded in part
_MOST_SAMPLES = 50_000  # of an epoch whose length is being tried out


def record_samples(benchmark: LoaderBenchmark, order: SampleOrder) -> list[RecordedEpoch]:
    """Returns two epochs, since a cache serves only the second. If the first passes its time limit, it is alone."""
    loader = benchmark.feed.loader
    loader.seeds_items = order["seeds_items"]
    most_batches = order["most_batches"] or math.inf
    schedule = loader.schedule
    if schedule and schedule.batches > most_batches + _LAST_BATCHES:
        schedule.only = [*range(int(most_batches)), *range(schedule.batches - _LAST_BATCHES, schedule.batches)]
    if schedule:
        most_batches = math.inf
    seed_everything(benchmark.config.seed)
    first = _record_epoch(benchmark, 0, most_batches, order["most_s"])
    if order["most_s"] and not first["is_whole"]:
        return [first]
    if order["most_s"]:  # A stream may end once, and never again.
        most_batches = 2 * len(first["batch_sizes"])
    return [first, _record_epoch(benchmark, 1, most_batches, most_s=None)]


def _record_epoch(benchmark: LoaderBenchmark, number: int, most_batches: float, most_s: float | None) -> RecordedEpoch:
    loader = benchmark.feed.loader
    schedule = loader.schedule
    is_whole = not (schedule and schedule.only)
    epoch = RecordedEpoch(samples=[], batch_sizes=[], is_whole=is_whole, length=None, workers=loader.round)
    places: Iterator[tuple[int, int]] | None = None
    if schedule:
        epoch["length"] = schedule.items
        places = schedule.places(number)
    samples = epoch["samples"]
    start = time.monotonic()
    for batch in loader.epoch(number):
        is_late = most_s and samples and (time.monotonic() - start > most_s or len(samples) > _MOST_SAMPLES)
        if is_late or len(epoch["batch_sizes"]) >= most_batches:
            epoch["is_whole"] = False
            break
        epoch["batch_sizes"].append(batch.items)
        for parts in _fingerprints_of(batch, benchmark):
            sample = RecordedSample(position=len(samples), index=None, parts=parts)
            if places:
                sample["position"], sample["index"] = next(places)
            samples.append(sample)
    return epoch


def _fingerprints_of(batch: Batch, benchmark: LoaderBenchmark) -> list[list[PartFingerprint]]:
    """8-bit images count as the model gets them, so that it makes no difference where they are normalised."""
    parts = named_parts(batch.content)
    name, first = next(iter(parts.items()))
    config = benchmark.config
    is_normalised = not (config.model.step and isinstance(config.data, CustomData))  # The user's step gets its own.
    if is_normalised and isinstance(first, Tensor) and first.dtype == torch.uint8:
        parts[name] = benchmark.feed.as_floats(first.to(benchmark.device.torch_device)).cpu()
    return fingerprints(parts, batch.items, root=getattr(config.data, "path", None) or "")
