"""The recorded calls of a module, as its example."""

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench_runner.config.recording_file import CALLS, OPTIONS, RecordingFacts
from bench_runner.models.examples.source import ExampleSource, InputRequest
from bench_runner.models.sources.script.generation import load_options, with_options
from bench_runner.portable.arguments import CallForm
from bench_runner.status import DataError, Unsupported

Tensors = Sequence[Tensor]
BatchAxes = Sequence[int | None]


def items_in(call: Tensors, axes: BatchAxes | None) -> int:
    """Returns a call's batch size. A call with no batch is one item."""
    for x, axis in zip(call, axes or (), strict=False):
        if axis is not None:
            return x.shape[axis]
    return 1


def largest_of(calls: Sequence[Tensors]) -> Tensors:
    return max(calls, key=lambda call: sum(x.numel() for x in call))


def batch_of(items: Sequence[tuple[Tensors, int]], axes: BatchAxes) -> list[Tensor]:
    """Returns the call of these items, each given as its call and its index. A tensor with no batch stays whole."""
    first_call, _ = items[0]
    tensors = []
    for place, axis in enumerate(axes):
        if axis is None:
            tensors.append(first_call[place].clone())
        else:
            tensors.append(torch.stack([call[place].select(axis, index) for call, index in items], axis))
    return tensors


class RecordedCalls(ExampleSource):
    """Gives a replay all the calls. A benchmark of one shape gets the largest, at any batch size."""

    takes_chunk = False

    def __init__(self, path: Path, facts: RecordingFacts, form: CallForm) -> None:
        self.facts = facts
        self.form = form
        self._path = path
        self._option_indices: list[int] | None = None
        if facts.generation:
            options = load_options(self._member(OPTIONS))
            self.form, self._option_indices = with_options(form, [options[key] for key in facts.generation.option_keys])

    def read(self) -> list[list[Tensor]]:
        """Returns each call's tensors. They are not kept here, where they would count towards the peak."""
        calls: list[list[Tensor]] = torch.load(self._member(CALLS), weights_only=True)
        if self._option_indices:
            return [[*call, torch.tensor(index)] for call, index in zip(calls, self._option_indices, strict=True)]
        return calls

    def audio_s_of(self, index: int) -> float:
        """Returns the seconds of speech in a call of `generate`, or 0."""
        if self.facts.generation is None:
            return 0.0
        return self.facts.generation.audio_s[index]

    def _member(self, name: str) -> io.BytesIO:
        try:
            with zipfile.ZipFile(self._path) as archive:
                return io.BytesIO(archive.read(name))
        except zipfile.BadZipFile:
            raise DataError(f"{self._path} is damaged. Give your script's command after -- again.") from None

    def make(self, request: InputRequest) -> Any:
        calls = self.read()
        largest = largest_of(calls)
        if len({tuple(x.shape for x in call) for call in calls}) > 1:
            self.warnings = ["The script's calls differ in size, and this is its largest. suite=replay times all."]
        item_shapes = self._item_shapes(largest)
        alike = [largest, *(call for call in calls if call is not largest and self._item_shapes(call) == item_shapes)]
        args, kwargs = self.form.filled(self._batch(alike, request))
        return tuple(args), kwargs

    def _item_shapes(self, call: Tensors) -> list[list[int]]:
        axes = self.facts.batch_axes or [None] * len(call)
        return [
            [size for axis, size in enumerate(x.shape) if axis != batch_axis]
            for x, batch_axis in zip(call, axes, strict=True)
        ]

    def _batch(self, calls: Sequence[Tensors], request: InputRequest) -> Tensors:
        axes = self.facts.batch_axes
        if axes is None:
            if request.batch_size != 1:
                raise Unsupported(
                    "The script's calls have no axis of independent items, so they keep their size. "
                    "A sweep with suite=replay measures their time and memory."
                )
            return calls[request.call % len(calls)]
        items = [(call, index) for call in calls for index in range(items_in(call, axes))]
        first = request.call * request.batch_size
        return batch_of([items[index % len(items)] for index in range(first, first + request.batch_size)], axes)
