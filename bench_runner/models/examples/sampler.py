"""Gives a benchmark an example as flat tensors: one batch to time, and others like it to verify on."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bench_runner.models.examples.passing import Passing
from bench_runner.models.examples.resizing import batch_size_of, jittered, with_batch_size
from bench_runner.models.examples.source import ExampleSource, InputRequest
from bench_runner.models.input_spec import TensorSpec
from bench_runner.models.state import bytes_of, random_state_kept, uncounted_copy
from bench_runner.portable.arguments import CallForm, tensors_within
from bench_runner.portable.outputs import map_tensors
from bench_runner.status import DataError

Tensors = list[Tensor]
Shape = tuple[int, ...]


class InputSampler:
    """Draws batches from an example's source, as the flat tensors that the wrapped model takes."""

    def __init__(self, source: ExampleSource, request: InputRequest, choose_passing: Callable[[Any], Passing]) -> None:
        """`request` is for the batch to time. `choose_passing` gets that example, and says how to pass any like it."""
        self.source = source
        self.request = request
        example = self._example(request)
        self.warnings = list(source.warnings)
        self._passing = choose_passing(example)
        arguments, rest = self._passing(example)
        self.rest = map_tensors(uncounted_copy, rest)  # what the model has no parameter for
        self.form = CallForm.of(arguments)
        tensors = tensors_within(arguments)
        self._example_items = batch_size_of(tensors)

        other_batch = self._probe(batch_size=3 if request.batch_size == 2 else 2)
        # A function may ignore the batch size, and then its example is as fixed as a file's.
        ignores_batch_size = other_batch is not None and _shapes(other_batch) == _shapes(tensors)
        self._is_fixed = not source.takes_batch or ignores_batch_size
        self._timed = self._resized(tensors, request)
        self._timed_shapes = _shapes(self._timed)
        self._timed_digests = _digests(self._timed)
        self.specs = self._specs(other_batch)

        if self._is_fixed:
            if self._example_items != request.batch_size:
                effect = "repeats them" if request.batch_size > self._example_items else "takes the first"
                self.warnings.append(
                    f"The example has {self._example_items} items on its first axis, and batch_size {effect}."
                )
        elif other_batch and len(other_batch) == len(tensors) and not any("batch" in spec.shape for spec in self.specs):
            self.warnings.append("No axis of the example has the batch's size. Items a second count batch_size items.")

    def _example(self, request: InputRequest) -> Any:
        with random_state_kept(), torch.no_grad():
            return self.source.make(request)

    def _tensors(self, request: InputRequest) -> Tensors:
        arguments, _ = self._passing(self._example(request))
        return tensors_within(arguments)

    def _probe(self, **sizes: Any) -> Tensors | None:
        """The example's tensors at other sizes. None if its source takes no sizes, or fails at these."""
        if self.source.takes_batch:
            with suppress(Exception):
                return self._tensors(replace(self.request, **sizes))
        return None

    def _specs(self, other_batch: Tensors | None) -> list[TensorSpec]:
        """A spec for each timed tensor. Probes at other sizes show which axes are the batch and the chunk."""
        other_chunk = None
        if self.request.sides:
            sides = tuple(side // 2 if side >= 32 else side * 2 for side in self.request.sides)
            other_chunk = self._probe(sides=sides, batch_size=1)
        if self._is_fixed:
            other_batch = None
        at_other_batch = self._comparable_shapes(other_batch)
        at_other_chunk = self._comparable_shapes(other_chunk)
        return list(map(self._spec, self._timed, self.form.names, at_other_batch, at_other_chunk))

    def _comparable_shapes(self, probe: Tensors | None) -> Sequence[Shape | None]:
        """For each timed tensor, its shape in the probe, or None if the probe does not have the same tensors."""
        if probe and len(probe) == len(self._timed):
            return _shapes(probe)
        return [None] * len(self._timed)

    def _spec(
        self, x: Tensor, name: str | None, at_other_batch: Shape | None, at_other_chunk: Shape | None
    ) -> TensorSpec:
        def is_batch(axis: int, size: int) -> bool:
            if size != self.request.batch_size:
                return False
            if at_other_batch:
                return at_other_batch[axis] != size
            return axis == 0

        def is_chunk(axis: int, size: int) -> bool:
            return size in self.request.sides and (not at_other_chunk or at_other_chunk[axis] != size)

        shape: list[int | str] = list(x.shape)
        for axis, size in enumerate(x.shape):
            if is_batch(axis, size):
                shape[axis] = "batch"
            elif is_chunk(axis, size):
                shape[axis] = "chunk"
        dtype: Any = "float" if x.is_floating_point() else str(x.dtype).removeprefix("torch.")
        return TensorSpec.model_construct(shape=shape, dtype=dtype, name=name)

    def _resized(self, tensors: Tensors, request: InputRequest) -> Tensors:
        """Contiguous copies on the CPU, with the request's batch size."""
        if self._is_fixed and self._example_items != request.batch_size:
            tensors = with_batch_size(tensors, request.batch_size, first=request.call * request.batch_size)
        return [x.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for x in tensors]

    def take_timed(self) -> Tensors:
        """Hands over the batch to time. That works once, since a copy that stayed here would count towards the peak."""
        timed = self._timed
        self._timed = []
        return timed

    @property
    def target(self) -> Tensor | None:
        """The training target: the first tensor of the example that `forward` does not accept."""
        return self._target_among(self.rest, self.request)

    def _target_among(self, rest: object, request: InputRequest) -> Tensor | None:
        tensors = tensors_within(rest)
        if not tensors:
            return None
        return self._resized(tensors[:1], request)[0]

    def digest(self) -> str:
        """A hash of the timed batch's values."""
        return hashlib.sha256(b"".join(self._timed_digests)).hexdigest()[:12]

    def for_call(self, call: int, seed: int, file: str | None = None) -> Tensors:
        """A batch of the timed shapes for one call of a verification.

        If the source has no other values, the first call gets the real ones, and later calls get them jittered.
        """
        request = replace(self.request, call=call, seed=seed, file=file, half=None)
        tensors = self._resized(self._tensors(request), request)
        if _shapes(tensors) != self._timed_shapes:  # as when a function pads to its longest item
            tensors = self._resized(self._tensors(self.request), self.request)
        if call > 1 and _digests(tensors) == self._timed_digests:
            generator = torch.Generator().manual_seed(seed + call)
            return [jittered(x, generator) for x in tensors]
        return tensors

    def target_for_call(self, call: int, seed: int) -> Tensor | None:
        """The training target that belongs to the batch of `for_call`."""
        request = replace(self.request, call=call, seed=seed, half=None)
        arguments, rest = self._passing(self._example(request))
        if _shapes(self._resized(tensors_within(arguments), request)) != self._timed_shapes:
            return self.target
        return self._target_among(rest, request)

    def can_vary(self) -> bool:
        """Whether later calls get other values than the timed ones."""
        return _digests(self.for_call(2, self.request.seed)) != self._timed_digests

    def items(self, count: int, seed: int, half: int | None, file: str | None) -> Iterator[Tensors]:
        """Distinct single items, to calibrate or verify on. A tensor with no batch axis in front is whole in each."""
        if not file:
            seed = self.request.seed
        tensors = self._tensors(replace(self.request, batch_size=2 * count, call=1, seed=seed, file=file, half=half))
        has_batch_axis = [spec.shape[:1] == ["batch"] for spec in self.specs]
        if len(tensors) != len(has_batch_axis) or not has_batch_axis[0]:
            raise DataError("Samples are taken from the example only if its first tensor has the batch in front.")
        distinct = {}
        for index in range(len(tensors[0])):
            item = [x[index] if is_batched else x for x, is_batched in zip(tensors, has_batch_axis, strict=True)]
            distinct[b"".join(_digests(item))] = item
        items = list(distinct.values())
        if not file and half is not None:  # A source that reads a file has taken the half itself.
            items = items[half::2]
        if not items:
            raise DataError("The example needs at least two items: some to calibrate on, and others to verify on.")
        return iter(items)


def _shapes(tensors: Tensors) -> list[Shape]:
    return [tuple(x.shape) for x in tensors]


def _digests(tensors: Tensors) -> list[bytes]:
    return [hashlib.sha256(bytes_of(x)).digest() for x in tensors]
