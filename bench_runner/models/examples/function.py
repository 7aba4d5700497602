"""An example that the user's own function makes."""

import inspect
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from bench_runner.config.chunk import Chunk
from bench_runner.models.examples.outline import digest_of
from bench_runner.models.examples.resizing import batch_size_of
from bench_runner.models.examples.source import ExampleSource, InputRequest
from bench_runner.models.examples.streams import is_stream, may_be_calls, read_beginning
from bench_runner.models.imports.user_code import add_import_folder, import_target
from bench_runner.models.state import seed_everything
from bench_runner.portable.arguments import tensors_within
from bench_runner.status import DataError

_SIZES = ("batch_size", "chunk_size")
_MOST_DRAWS = 32
_FEW_DRAWS = 8


class FunctionExample(ExampleSource):
    """Calls the function that `model.example` names. A target that is no function is the example itself."""

    def __init__(self, target: str) -> None:
        self._target = target
        imported = import_target(target)
        self._function: Callable[..., Any] = imported if callable(imported) else lambda: imported
        self._parameters = _size_parameters(self._function)
        self.takes_batch = "batch_size" in self._parameters
        self.takes_chunk = "chunk_size" in self._parameters

    def make(self, request: InputRequest) -> Any:
        example = self._call(request)
        if is_stream(example):
            return self._one_of(example, request.call)
        return example

    def examples(self, request: InputRequest, batch_sizes: Sequence[int]) -> tuple[Iterable[Any], bool]:
        """Returns what it gives for requests of these sizes in turn, and whether it gives them as a series of calls."""
        first = self._call(replace(request, batch_size=batch_sizes[0]))
        if not is_stream(first):
            if may_be_calls(first) and not self.takes_batch:
                return [first], False
            return self._draws(first, request, batch_sizes), False
        if not self.takes_batch:
            return first, True
        streams = {size: iter(self._call(replace(request, batch_size=size))) for size in batch_sizes}
        return _in_turn([streams[size] for size in batch_sizes]), True

    def _draws(self, first: Any, request: InputRequest, batch_sizes: Sequence[int]) -> Iterator[Any]:
        """Yields the results of further seeds: none if they are the same, and few if their shapes are."""
        if not self.takes_batch:
            batch_sizes = batch_sizes[:1]
        digests = set()
        shapes: set[object] = set()
        example = first
        for call in range(math.ceil(_MOST_DRAWS / len(batch_sizes)) * len(batch_sizes)):
            turn = call % len(batch_sizes)
            if call and not turn and call >= _FEW_DRAWS and len(shapes) <= len(set(batch_sizes)):
                return
            if call:
                example = self._call(replace(request, batch_size=batch_sizes[turn], call=call))
            digests.add(digest_of([example]))
            if call == len(batch_sizes) and len(digests) <= len(set(batch_sizes)):
                return
            shapes.add(_shapes(example))
            yield example

    def _one_of(self, stream: Iterable[Any], number: int) -> Any:
        """Returns one call of a series, for a benchmark of one shape. It has the first call's shapes."""
        calls = read_beginning(islice(stream, _MOST_DRAWS)).calls
        if not calls:
            raise DataError(f"{self._target} gave no call.")
        alike = [call for call in calls if _shapes(call) == _shapes(calls[0])]
        if len(alike) < len(calls):
            self.warnings = ["The example's calls differ in size, and only the first is timed. suite=replay times all."]
        return alike[number % len(alike)]

    def _call(self, request: InputRequest) -> Any:
        chunk_size: int | tuple[int, ...] | None = request.sides or None
        if len(request.sides) == 1:
            chunk_size = request.sides[0]
        sizes = {"batch_size": request.batch_size, "chunk_size": chunk_size}
        kwargs = {
            parameter.name: sizes[size]
            for size, parameter in self._parameters.items()
            if sizes[size] is not None or parameter.default is parameter.empty
        }
        seed_everything((request.seed + request.call) % 2**32)
        try:
            return self._function(**kwargs)
        except (TypeError, ValueError, RuntimeError) as error:
            if None in kwargs.values():
                raise ValueError(f"{self._target} fails with no chunk size, so give chunk_size: {error}") from error
            raise


def _shapes(example: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(x.shape) for x in tensors_within(example))


def _in_turn(streams: Sequence[Iterator[Any]]) -> Iterator[Any]:
    """Yields the next call of each stream in turn, until one of them ends."""
    for calls in zip(*streams, strict=False):
        yield from calls


def _size_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The parameters that get `batch_size` and `chunk_size`: those of these names, or else the first two.

    One of the first two that has a default keeps it, unless its name has `batch` or `chunk` in it.
    """
    parameters = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    by_size = {parameter.name: parameter for parameter in parameters if parameter.name in _SIZES}
    for size, parameter in zip(_SIZES, parameters, strict=False):
        is_required = parameter.default is parameter.empty
        if parameter.name not in _SIZES and (is_required or size.removesuffix("_size") in parameter.name):
            by_size.setdefault(size, parameter)
    return by_size


def fixed_batch_size(target: str, folders: str, chunk_size: int | str | None) -> int | None:
    """The batch size of what an example function returns, or None if it goes by the one that it is given.

    Planning calls this in a process of its own. `folders` has the working folder and `model.root`, as JSON.
    """
    workdir, root = json.loads(folders)
    os.chdir(workdir)
    if root:
        add_import_folder(Path(root))
    source = FunctionExample(target)
    sides = Chunk.parse(chunk_size).sides if chunk_size else ()
    request = InputRequest(batch_size=1, sides=sides, use="inference", seed=0)
    example = source.make(request)
    if source.takes_batch and _shapes(source.make(replace(request, batch_size=2))) != _shapes(example):
        return None
    return batch_size_of(tensors_within(example))
