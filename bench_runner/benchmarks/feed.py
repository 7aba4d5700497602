"""Brings a data set's batches to a benchmark's model."""

import time
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch import Tensor

from bench_runner.benchmarks.benchmark import Benchmark
from bench_runner.benchmarks.verification_input import preprocessing_for
from bench_runner.config.listing import takes_dotted
from bench_runner.core.columns import Figures
from bench_runner.data import prefetcher
from bench_runner.data.batches import Batch
from bench_runner.data.contents import tensors_of
from bench_runner.data.image_file import Normaliser
from bench_runner.data.items import Wanted
from bench_runner.data.loader import Loader
from bench_runner.models.images.preprocessing import Preprocessing
from bench_runner.models.imports.source_files import newly_imported_sources
from bench_runner.models.model import Model
from bench_runner.portable.outputs import map_tensors


def wanted_by(benchmark: Benchmark, model: Model, example: tuple[Tensor, ...], is_training: bool) -> Wanted:
    """Returns what a data set needs to know of the model. `example` is a batch as the model takes it."""
    config = benchmark.config
    audio = model.audio
    reads_pictures = config.data.is_real and example[0].dim() == 4
    return Wanted(
        shape=tuple(example[0].shape[1:]),
        batch_size=benchmark.batch_size,
        is_training=is_training,
        seed=config.seed,
        num_classes=model.task.num_classes or getattr(config.model, "num_classes", None),
        sample_rate=audio.sample_rate if audio else None,
        sources=audio.sources if audio else None,
        example=() if config.data.is_real else [_as_loaded(tensor) for tensor in example],
        with_dotted=takes_dotted(config.pins),
        warn=benchmark.warn,
        preprocessing=preprocessing_for(model, config.data) if reads_pictures else Preprocessing(),
        class_names=() if is_training else model.class_names(),
    )


def _as_loaded(tensor: Tensor) -> Tensor:
    """Returns the tensor as a loader would give it: on the host, and in fp32 if it holds floats."""
    return tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None).contiguous()


class Feed:
    """A loader whose batches are taken one at a time, with an account of what each of its workers did."""

    def __init__(self, benchmark: Benchmark, model: Model, wanted: Wanted, keeps_form: bool = False) -> None:
        """With `keeps_form`, a batch stays as the loader gives it. Otherwise it becomes a list of tensors."""
        self.keeps_form = keeps_form
        config = benchmark.config
        self._device = benchmark.device
        with newly_imported_sources(benchmark.facts["source_files"]):
            self.loader = Loader(config, wanted, self._device.torch_device.type != "cpu")
        self._names = [spec.name for spec in model.inputs]
        self._takes_floats = model.inputs[0].dtype == "float"
        self._normalise = Normaliser(wanted.preprocessing, self._device.torch_device)
        self.prefetches = config.data.prefetcher
        self._batches: Generator[Batch, None, None] | None = None
        self._by_worker: dict[int, Counter[str]] = defaultdict(Counter)
        self.startup_s: float | None = None
        benchmark.facts.update(data_items=self.loader.items, workers=self.loader.workers)
        benchmark.work_sizes["round"] = self.loader.round
        if self.loader.makes_own_batches:
            benchmark.facts["workers"] = None
            wanted.warn(
                "The data is an iterable of whole batches, so batch_size and the data.* loader keys do not reach it."
            )

    def start(self, batches: Iterator[Batch], on_device: bool = True) -> None:
        """Takes these batches from now on. With `on_device`, the prefetcher copies them there, if there is one."""
        self.stop()
        self._batches = self._through(batches, on_device)

    def _through(self, batches: Iterator[Batch], on_device: bool) -> Generator[Batch, None, None]:
        if self.prefetches and on_device:
            yield from prefetcher.prefetched(batches, self.to_device, self._device)
        else:
            yield from batches

    def stop(self) -> None:
        if self._batches:
            self._batches.close()

    def next(self) -> Batch | None:
        """Returns the next batch, or None at the end."""
        assert self._batches is not None
        start = time.perf_counter()
        batch = next(self._batches, None)
        self.startup_s = self.startup_s or time.perf_counter() - start
        if batch and batch.seconds:
            self._by_worker[batch.worker].update(batch.seconds, batches=1, items=batch.items)
        return batch

    def drain(self) -> None:
        """Takes the batches that were made while nobody was asking, which would make the loader look faster."""
        waiting = self.loader.depth + self.loader.round
        if self.prefetches:
            waiting += prefetcher.DEPTH
        for _ in range(waiting):
            self.next()
        self._by_worker.clear()

    def to_device(self, content: Any) -> Any:
        if not self.keeps_form:
            content = tensors_of(content, self._names)
        return map_tensors(lambda x: x.to(self._device.torch_device, non_blocking=True), content)

    def placed(self, batch: Batch) -> Any:
        """Returns the batch's content on the device."""
        if self.prefetches:
            return batch.content
        return self.to_device(batch.content)

    def as_floats(self, x: Tensor) -> Tensor:
        """Normalises 8-bit images, on the device."""
        if x.dtype == torch.uint8 and x.dim() == 4 and self._takes_floats:
            return self._normalise(x)
        return x

    def figures(self) -> Figures:
        stages = ("read", "transform", "collate")
        workers = [
            {"worker": worker, "batches": sums["batches"], "items": sums["items"]}
            | {f"{stage}_s": sums[stage] / sums["batches"] for stage in stages if stage in sums}
            for worker, sums in sorted(self._by_worker.items())
        ]
        return {"loader_startup_s": self.startup_s, "by_worker": workers or None}
