"""Gathers the real calls of the source that a config names, once for all processes of a job."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from bench_runner.backends.artifact_cache import ArtifactCache, name_for
from bench_runner.benchmarks.real_calls.files import Item, file_calls, item_calls
from bench_runner.benchmarks.real_calls.model_input import ModelInput
from bench_runner.benchmarks.real_calls.sample import PendingCall, RealCall, RealCalls, requests_of, sample_of
from bench_runner.benchmarks.real_calls.user_code import data_batches
from bench_runner.benchmarks.samples import data_name
from bench_runner.benchmarks.spec import CallsSpec
from bench_runner.config.config import EXAMPLE, Config
from bench_runner.config.listing import takes_dotted
from bench_runner.core.limits import MAX_READ_CALLS
from bench_runner.core.targets import is_saved_file
from bench_runner.data.items import Items, Wanted
from bench_runner.data.sources.build import build_data
from bench_runner.data.sources.spec import CustomData, Hdf5Data, ImageFolderData, SegmentationData, ZipData
from bench_runner.models.examples.function import FunctionExample
from bench_runner.models.examples.outline import digest_of, outline_of
from bench_runner.models.examples.saved import read_example
from bench_runner.models.examples.source import InputRequest
from bench_runner.models.examples.streams import Beginning, calls_in, may_be_calls, read_beginning
from bench_runner.models.imports.source_files import newly_imported_sources
from bench_runner.models.model import Model
from bench_runner.models.sources.script.calls import RecordedCalls, items_in
from bench_runner.models.state import random_state_kept, uncounted_copy
from bench_runner.status import DataError

_FILE = "calls.pt"
_PICTURE_DATA = (ImageFolderData, ZipData, Hdf5Data, SegmentationData)


@dataclass(frozen=True)
class CallSource:
    """Makes the calls of `verify.input`, `data` or `model.example`. It holds no reference to the model's weights."""

    config: Config
    options: CallsSpec
    batch_sizes: Sequence[int]
    model_input: ModelInput
    cache: ArtifactCache
    name: str  # differs wherever the calls may

    input_class: ClassVar[type[ModelInput]] = ModelInput

    @classmethod
    def of(cls, config: Config, benchmark: str, model: Model, cache: ArtifactCache) -> Self:
        options = config.suite[benchmark]
        assert isinstance(options, CallsSpec)
        batch_sizes = options.request_sizes or [config.batch_size_of(benchmark)]
        chunk = config.chunk_of(benchmark)
        code = (config.model, model.facts["source_files"], config.workdir, config.snapshot)
        files = (data_name(config), config.data_stamp, config.verify.input, config.pins, options.digest)
        name = name_for(code, files, batch_sizes, chunk, config.seed, options.generates and options)
        return cls(config, options, batch_sizes, cls.input_class(config, chunk, model), cache, name)

    def calls_of(self, key: str) -> RealCalls:
        """Returns the calls of the source with that key, in memory that no peak counts."""
        made: list[RealCalls] = []

        def make(folder: Path) -> None:
            made.append(self._gather(key))
            try:
                torch.save(made[0], folder / _FILE)
            except (pickle.PicklingError, AttributeError, TypeError):  # Each process then gathers them itself.
                (folder / _FILE).unlink(missing_ok=True)

        file = self.cache.get(f"calls-{name_for(self.name, key)}", make).folder / _FILE
        if made:
            real = made[0]
        elif file.exists():
            real = torch.load(file, mmap=True, weights_only=False)
        else:
            real = self._gather(key)
        return replace(real, calls=list(map(_uncounted, real.calls)), spare=list(map(_uncounted, real.spare)))

    def _gather(self, key: str) -> RealCalls:
        source_files: dict[str, str] = {}
        with newly_imported_sources(source_files), random_state_kept(), torch.no_grad():
            if key == EXAMPLE:
                real = self._of_example()
            elif key == "data":
                real = self._of_data()
            else:
                real = self._of_file(str(self.config.verify.input))
        real.source_files = source_files
        return real

    def _of_file(self, path: str) -> RealCalls:
        if is_saved_file(path):
            return self._of_values([read_example(path, is_trusted=False)], path, self.model_input.flatten)
        return self._of_items(path)

    def _of_items(self, path: str) -> RealCalls:
        preparation = self.model_input.preparation()
        return file_calls(path, preparation, self.batch_sizes, self.model_input.flatten, self.config.seed)

    def _of_example(self) -> RealCalls:
        source = self.model_input.model.example
        assert source is not None
        if isinstance(source, RecordedCalls):
            return _of_recording(source)
        request = InputRequest(self.batch_sizes[0], self.model_input.typed_sides, "inference", self.config.seed)
        flatten = self.model_input.flatten_example
        if not isinstance(source, FunctionExample):
            return self._of_values([source.make(request)], EXAMPLE, flatten)
        examples, is_series = source.examples(request, self.batch_sizes)
        beginning = read_beginning(examples)
        if is_series or (source.takes_batch and not may_be_calls(beginning.calls[0])):
            real = _of_series(beginning, EXAMPLE, flatten)
            if not source.takes_batch:
                self._warn_of_own_batches(real, EXAMPLE)
        else:
            real = self._of_values(beginning.calls, EXAMPLE, flatten)
        return self._signed(real, beginning)

    def _of_values(self, values: list[Any], origin: str, flatten: Callable[[Any], RealCall]) -> RealCalls:
        """Returns the calls in lists of calls. Values that are one batch each are cut into requests."""
        examples = [call for value in values for call in calls_in(value, self.model_input.function)]
        real = _of_series(Beginning(examples, is_whole=True), origin, flatten)
        if may_be_calls(values[0]) or len({call.items for call in real.calls}) > 1:
            self._warn_of_own_batches(real, origin)
            return real
        if list(self.batch_sizes) == [real.calls[0].items]:
            return real
        batches = real.timed
        requests = requests_of(len(batches) * batches[0].items, self.batch_sizes)
        if len({tuple(x.shape for x in call.tensors) for call in batches}) == 1:
            pending = [PendingCall(partial(_items_of, batches, indices), (len(indices),)) for indices in requests]
        else:  # Items of different sizes cannot share a request.
            pending = [
                PendingCall(partial(_items_of, [batch], indices), (batch.size * len(indices),))
                for batch in batches
                for indices in requests_of(batch.items, self.batch_sizes)
            ]
        cut = sample_of(pending)
        cut.warnings += real.warnings
        return cut

    def _of_data(self) -> RealCalls:
        options = self.config.data
        if isinstance(options, _PICTURE_DATA) and ":" not in options.collate:
            return self._of_pictures()
        warnings: list[str] = []
        wanted = self._wanted(warnings)
        if not isinstance(options, CustomData):
            wanted = replace(wanted, shape=self.model_input.item_shape(), preprocessing=self.model_input.preprocessing)
        beginning = read_beginning(data_batches(options, wanted, self.batch_sizes))
        real = _of_series(beginning, "data", self.model_input.flatten_batch)
        real.warnings += warnings
        if isinstance(options, CustomData):
            return self._signed(real, beginning)
        return real

    def _of_pictures(self) -> RealCalls:
        """Returns the calls of a data set's pictures, which go through the model's own processor."""
        preparation = self.model_input.preparation()
        if preparation.modality != "image":
            raise DataError(
                f"data={self.config.data.source} holds pictures, and this model takes {preparation.modality}."
            )
        warnings: list[str] = []
        data = build_data(self.config.data, replace(self._wanted(warnings), shape=(preparation.channels, 1, 1)))
        assert isinstance(data, Items)
        order = torch.randperm(len(data), generator=torch.Generator().manual_seed(self.config.seed))
        items = [Item(partial(_picture_in, data, index), (1,)) for index in order[:MAX_READ_CALLS].tolist()]
        real = item_calls(items, preparation, self.batch_sizes, self.model_input.flatten)
        real.warnings += warnings
        return real

    def _wanted(self, warnings: list[str]) -> Wanted:
        audio = self.model_input.model.audio
        return Wanted(
            shape=(),
            batch_size=self.batch_sizes[0],
            is_training=False,
            seed=self.config.seed,
            sample_rate=audio.sample_rate if audio else None,
            sources=audio.sources if audio else None,
            with_dotted=takes_dotted(self.config.pins),
            warn=warnings.append,
            needs_labels=False,
        )

    def _warn_of_own_batches(self, real: RealCalls, origin: str) -> None:
        sizes = {call.items for call in real.calls}
        if list(self.batch_sizes) != [1] and sizes != set(self.batch_sizes):
            real.warnings.append(f"The calls of {origin} keep their own batches, so the batch size changes nothing.")

    def _signed(self, real: RealCalls, beginning: Beginning) -> RealCalls:
        """Notes the digest of what the user's code gave, and warns if planning saw other calls at these sizes."""
        real.digest = digest_of(beginning.calls)
        planned = self.options.planned_digest(self.batch_sizes)
        if planned and planned != real.digest:
            real.warnings.append(
                "Your code gave other calls than when the experiment was planned, so the signature does not stand "
                "for them. Seed what it draws, and leave its files as they are."
            )
        return real


def _of_recording(source: RecordedCalls) -> RealCalls:
    """Returns a script's calls, which are a sample already."""
    facts = source.facts
    calls = [
        RealCall(
            tuple(tensors),
            items_in(tensors, facts.batch_axes),
            source.form,
            audio_s=source.audio_s_of(index),
            is_timed=index not in facts.untimed,
        )
        for index, tensors in enumerate(source.read())
    ]
    return RealCalls(calls)


def _of_series(beginning: Beginning, origin: str, flatten: Callable[[Any], RealCall]) -> RealCalls:
    """Returns a sample of the calls that have the commonest form."""
    if not beginning.calls:
        raise DataError(f"{origin} gave no call.")
    by_form: dict[Hashable, list[RealCall]] = defaultdict(list)
    for example in beginning.calls:
        call = flatten(example)
        by_form[outline_of((call.form, call.tensors))].append(call)
    calls = max(by_form.values(), key=len)
    total = len(beginning.calls)
    if 2 * len(calls) < total:
        raise DataError(
            f"The {total:,} calls of {origin} have {len(by_form):,} forms, and none is that of half of them. Calls may "
            "differ in their tensors' sizes and values, but not in their axes, types or other arguments."
        )
    real = sample_of([PendingCall.of(call) for call in calls])
    if len(calls) < total:
        real.warnings.append(
            f"{total - len(calls):,} of the {total:,} calls of {origin} are left out, because they have other "
            "arguments, axes or types than most."
        )
    if not beginning.is_whole:
        real.warnings.append(f"Only {total:,} calls of {origin} were read.")
    return real


def _items_of(batches: Sequence[RealCall], indices: list[int]) -> RealCall:
    """Returns a call of these items of equal batches. A tensor with no batch axis in front stays whole."""
    count = batches[0].items
    tensors = []
    for place, first in enumerate(batches[0].tensors):
        if first.dim() and len(first) == count:
            tensors.append(torch.stack([batches[index // count].tensors[place][index % count] for index in indices]))
        else:
            tensors.append(first)
    return RealCall(tuple(tensors), len(indices), batches[0].form)


def _picture_in(data: Items, index: int) -> Any:
    return data.read(index)[0]


def _uncounted(call: RealCall) -> RealCall:
    return replace(call, tensors=tuple(map(uncounted_copy, call.tensors)))
