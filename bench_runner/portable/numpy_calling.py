"""Calls an export's program on NumPy arrays, by the model's own argument names. This module imports no torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy

from bench_runner.portable.call_counts import CallCounts
from bench_runner.portable.shapes import ShapeRange
from bench_runner.status import DataDependentBranch, NotFast

Key = str | int  # an argument's name, or its position if it has none
_WITH_TORCH = "The NumPy form has no other code to fall back on. `load()`, with torch, takes such a call."


@dataclass(frozen=True)
class Array:
    """One input array of the program."""

    place: int  # among the program's inputs
    name: str
    dtype: str
    batch_axis: int | None = None  # along which a batch of another size may be cut and filled up
    calibrated: tuple[float, float] | None = None  # the values that int8 takes without clipping them

    def checked(self, value: Any) -> numpy.ndarray:
        """Returns the value as an array of the program's type. Raises if that would change more than its rounding."""
        try:
            given = numpy.asarray(value)
        except ValueError:
            raise ValueError(f"The items of {self.name} differ in length. Pad them, as with padding=True.") from None
        if given.dtype == object and given.ndim:
            raise ValueError(f"The items of {self.name} differ in length. Pad them, as with padding=True.")
        x = given
        if given.dtype != self.dtype:
            x = self._cast(given)
        if self.calibrated and x.size and not self.calibrated[0] <= x.min() <= x.max() <= self.calibrated[1]:
            raise ValueError(f"{self.name} lies outside {self.calibrated}, which int8 was calibrated on. {_WITH_TORCH}")
        return numpy.asarray(x, order="C")

    def _cast(self, given: numpy.ndarray) -> numpy.ndarray:
        wanted = numpy.dtype(self.dtype)
        kinds = "biu" if wanted.kind in "biu" else wanted.kind
        if given.size and given.dtype.kind not in kinds:
            raise TypeError(f"{self.name} must be an array of {wanted}, not of {given.dtype}.")
        with numpy.errstate(over="ignore"):
            x = given.astype(wanted)
        if wanted.kind in "biu":
            is_kept = numpy.array_equal(x, given)
        else:
            is_kept = numpy.array_equal(numpy.isfinite(x), numpy.isfinite(given))
        if not is_kept:
            raise ValueError(f"{self.name} holds values that do not fit into {wanted}.")
        return x


@dataclass(frozen=True)
class NumpyModel:
    """The exported model, for NumPy arrays. It returns them in plain dicts, lists and tuples."""

    program: Callable[..., Any]
    arguments: Mapping[Key, Any]  # of the measured call, with an `Array` in each tensor's place
    shapes: Sequence[ShapeRange]  # that it was built for. A program of several sizes checks their bounds itself.
    positional: Sequence[str] = ()  # the names of the arguments that can be given by position
    implied: Mapping[str, Any] = field(default_factory=dict)  # what stands for an argument that is left out
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of the model's other arguments
    counts: CallCounts = field(default_factory=CallCounts)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        found: dict[Array, numpy.ndarray] = {}
        given = self._by_key(args, kwargs)
        for key, measured in self.arguments.items():
            _collect(measured, given[key], str(key), found)
        arrays = sorted(found, key=lambda array: array.place)
        inputs = [found[array] for array in arrays]
        shapes = [x.shape for x in inputs]
        try:
            if any(proven.sizes_in(shapes) is not None for proven in self.shapes):
                output = self.program(*inputs)
            else:
                output = self._in_batches(arrays, inputs)
        except (NotFast, DataDependentBranch) as refusal:
            described = ", ".join(f"{array.name} {list(found[array].shape)}" for array in arrays)
            raise ValueError(f"{str(refusal).rstrip('.')}. This call has {described}. {_WITH_TORCH}") from None
        self.counts.note_fast()
        return output

    def _by_key(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Key, Any]:
        """Returns the call's arguments. Raises TypeError unless they are the measured call's."""
        keys: list[Key] = [*self.positional, *range(len(self.positional), len(args))]
        given = dict(zip(keys, args, strict=False))
        for name, value in kwargs.items():
            if name in given:
                raise TypeError(f"The model got {name} twice, by position and by name.")
            given[name] = value
        for key, value in given.items():
            if key not in self.arguments and not self._is_default(key, value):
                raise TypeError(f"The export was not built for the argument {key}. {self._usage()} {_WITH_TORCH}")
        for name, value in self.implied.items():
            given.setdefault(name, value)
        missing = [str(key) for key in self.arguments if key not in given]
        if missing:
            raise TypeError(f"This call lacks {' and '.join(missing)}. {self._usage()}")
        return given

    def _is_default(self, key: Key, value: Any) -> bool:
        if key == "token_type_ids" and "input_ids" in self.arguments:  # Some tokenizers add them for any model.
            return not numpy.any(value)
        return isinstance(key, str) and key in self.defaults and _is_same(self.defaults[key], value)

    def _usage(self) -> str:
        return f"It takes {', '.join(str(key) for key in self.arguments if key not in self.implied)}."

    def _in_batches(self, arrays: Sequence[Array], inputs: Sequence[numpy.ndarray]) -> Any:
        """Cuts a batch into micro-batches of the measured size, and fills the last one up with its last item."""
        ranges = " or ".join(proven.describe() for proven in self.shapes)
        refusal = NotFast(f"The input's shape is not among those that were proven, {ranges}")
        batched = [array for array in arrays if array.batch_axis is not None]
        measured = self.shapes[0].axes
        if not batched or [x.ndim for x in inputs] != list(map(len, measured)):
            raise refusal
        counts = {inputs[array.place].shape[array.batch_axis or 0] for array in batched}
        count = counts.pop()
        if counts or not count:
            raise refusal
        size = int(measured[batched[0].place][batched[0].batch_axis or 0])
        outputs = []
        for start in range(0, count, size):
            items = numpy.arange(start, start + size).clip(max=count - 1)
            piece = list(inputs)
            for array in batched:
                piece[array.place] = inputs[array.place].take(items, array.batch_axis)
            if not self.shapes[0].covers([x.shape for x in piece]):
                raise refusal
            outputs.append(self.program(*piece))
        return _joined(outputs, count)


def _collect(measured: Any, value: Any, name: str, found: dict[Array, numpy.ndarray]) -> None:
    """Adds the arrays within one argument to `found`. Raises if anything else in it is not as it was measured."""
    if isinstance(measured, Array):
        found[measured] = measured.checked(value)
    elif isinstance(measured, dict) and isinstance(value, Mapping) and measured.keys() == value.keys():
        for key, member in measured.items():
            _collect(member, value[key], f"{name}[{key!r}]", found)
    elif isinstance(measured, list | tuple) and isinstance(value, list | tuple) and len(measured) == len(value):
        for index, member in enumerate(measured):
            _collect(member, value[index], f"{name}[{index}]", found)
    elif not _is_same(measured, value):
        raise ValueError(f"The export was built for another {name}. {_WITH_TORCH}")


def _is_same(plain: Any, value: Any) -> bool:
    if isinstance(value, numpy.ndarray) or isinstance(plain, bool) != isinstance(value, bool | numpy.bool_):
        return False
    return bool(plain == value)


def _joined(outputs: Sequence[Any], count: int) -> Any:
    """Returns the outputs of micro-batches as that of one batch with so many items."""
    first = outputs[0]
    if isinstance(first, numpy.ndarray):
        return numpy.concatenate(outputs)[:count]
    if isinstance(first, dict):
        return {key: _joined([output[key] for output in outputs], count) for key in first}
    if isinstance(first, list | tuple):
        return type(first)(_joined(members, count) for members in zip(*outputs, strict=True))
    return first
