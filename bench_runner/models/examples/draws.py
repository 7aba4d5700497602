"""Gives a benchmark an example as flat tensors: one batch to time, and others like it to verify on."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bench_runner.models.examples.passing import Passing
from bench_runner.models.examples.resizing import items_of, jittered, with_items
from bench_runner.models.examples.source import ExampleSource, InputRequest
from bench_runner.models.input_spec import TensorSpec
from bench_runner.models.state import bytes_of, random_state_kept, uncounted_copy
from bench_runner.portable.arguments import CallForm, tensors_within
from bench_runner.portable.outputs import map_tensors
from bench_runner.status import DataError

Tensors = list[Tensor]


class InputSampler:
    def __init__(self, source: ExampleSource, asked: InputRequest, passing_for: Callable[[Any], Passing]) -> None:
        self.source, self.asked = source, asked
        example, self.warnings = self._example(asked), list(source.warnings)
        self._passing = passing_for(example)
        arguments, rest = self._passing(example)
        self.rest = map_tensors(uncounted_copy, rest)
        self.form, own = CallForm.of(arguments), tensors_within(arguments)
        self._items, probe = items_of(own), self._probe(batch_size=3 if asked.batch_size == 2 else 2)
        # A function may ignore the batch size, and then its example is as fixed as a file's.
        self._is_fixed = not source.takes_batch or (probe is not None and _shapes(probe) == _shapes(own))
        self._timed = self._sized(own, asked)
        self._timed_shapes, self._timed_values = _shapes(self._timed), list(map(_identity, self._timed))
        self.specs = list(map(self._spec, self._timed, self.form.names, *self._other_sizes(probe)))
        if self._is_fixed and self._items != asked.batch_size:
            how = "repeats them" if asked.batch_size > self._items else "takes the first"
            self.warnings.append(f"The example has {self._items} items on its first axis, and batch_size {how}.")
        elif (
            not self._is_fixed and probe and len(probe) == len(own) and not any("batch" in s.shape for s in self.specs)
        ):
            self.warnings.append("No axis of the example has the batch's size. Items a second count batch_size items.")

    def _example(self, asked: InputRequest) -> Any:
        with random_state_kept(), torch.no_grad():
            return self.source.make(asked)

    def _tensors(self, asked: InputRequest) -> Tensors:
        return tensors_within(self._passing(self._example(asked))[0])

    def _probe(self, **sizes: Any) -> Tensors | None:
        with suppress(Exception):
            return self._tensors(replace(self.asked, **sizes)) if self.source.takes_batch else None
        return None

    def _other_sizes(self, probe: Tensors | None) -> tuple[list[Any], list[Any]]:
        """Each tensor's shape for another batch size and for another chunk, where that is known."""
        sides = tuple(side // 2 if side >= 32 else side * 2 for side in self.asked.sides)
        others = None if self._is_fixed else probe, self._probe(sides=sides, batch_size=1) if sides else None
        count = len(self._timed)
        first, second = (_shapes(own) if own and len(own) == count else [None] * count for own in others)
        return first, second

    def _spec(self, x: Tensor, name: str | None, other_batch: Any, other_chunk: Any) -> TensorSpec:
        def word(axis: int, size: int) -> int | str:
            if size == self.asked.batch_size and (other_batch[axis] != size if other_batch else axis == 0):
                return "batch"
            return "chunk" if size in self.asked.sides and not (other_chunk and other_chunk[axis] == size) else size

        dtype: Any = "float" if x.is_floating_point() else str(x.dtype).removeprefix("torch.")
        return TensorSpec.model_construct(shape=list(map(word, range(x.dim()), x.shape)), dtype=dtype, name=name)

    def _sized(self, tensors: Tensors, asked: InputRequest) -> Tensors:
        if self._is_fixed and (self._items != asked.batch_size):
            tensors = with_items(tensors, asked.batch_size, asked.call * asked.batch_size)
        return [x.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for x in tensors]

    def take_timed(self) -> Tensors:
        """Once, since a copy that stayed here would count towards the peak."""
        timed, self._timed = self._timed, []
        return timed

    @property
    def target(self) -> Tensor | None:
        """What the model has no place for may be its batch's target."""
        found = tensors_within(self.rest)
        return self._sized(found[:1], self.asked)[0] if found else None

    def digest(self) -> str:
        return hashlib.sha256(b"".join(self._timed_values)).hexdigest()[:12]

    def for_call(self, call: int, seed: int, file: str | None = None) -> Tensors:
        """Of the timed shapes. If the source has no other values, the first call has the real ones."""
        asked = replace(self.asked, call=call, seed=seed, file=file, half=None)
        own = self._sized(self._tensors(asked), asked)
        if _shapes(own) != self._timed_shapes:  # as when a function pads to its longest item
            own = self._sized(self._tensors(self.asked), self.asked)
        if call > 1 and list(map(_identity, own)) == self._timed_values:
            generator = torch.Generator().manual_seed(seed + call)
            return [jittered(x, generator) for x in own]
        return own

    def can_vary(self) -> bool:
        return list(map(_identity, self.for_call(2, self.asked.seed))) != self._timed_values

    def items(self, count: int, seed: int, half: int | None, file: str | None) -> Iterator[Tensors]:
        """Different ones. A tensor with no batch in front is whole in each."""
        asked = replace(self.asked, batch_size=2 * count, call=1, seed=seed, file=file, half=half)
        tensors = self._tensors(asked if file else replace(asked, seed=self.asked.seed))
        leads = [spec.shape[:1] == ["batch"] for spec in self.specs]
        if len(tensors) != len(leads) or not leads[0]:
            raise DataError("Samples are taken from the example only if its first tensor has the batch in front.")
        rows = ([x[row] if led else x for x, led in zip(tensors, leads, strict=True)] for row in range(len(tensors[0])))
        different = list({b"".join(map(_identity, row)): row for row in rows}.values())
        if not (own := different if file or half is None else different[half::2]):
            raise DataError("The example needs at least two items: some to calibrate on, and others to verify on.")
        return iter(own)


def _shapes(tensors: Tensors) -> list[Any]:
    return [tuple(x.shape) for x in tensors]


def _identity(x: Tensor) -> bytes:
    return hashlib.sha256(bytes_of(x)).digest()
