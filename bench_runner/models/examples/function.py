"""An example that the user's own function makes."""

import inspect
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench_runner.config.chunk import Chunk
from bench_runner.models.examples.resizing import batch_size_of
from bench_runner.models.examples.source import ExampleSource, InputRequest
from bench_runner.models.imports.user_code import add_import_folder, import_target
from bench_runner.models.state import seed_everything
from bench_runner.portable.arguments import tensors_within

_SIZES = ("batch_size", "chunk_size")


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
    """The batch size of what an example function returns, or None if the function takes one.

    Planning calls this in a process of its own. `folders` has the working folder and `model.root`, as JSON.
    """
    workdir, root = json.loads(folders)
    os.chdir(workdir)
    if root:
        add_import_folder(Path(root))
    source = FunctionExample(target)
    sides = Chunk.parse(chunk_size).sides if chunk_size else ()
    if source.takes_batch:
        return None
    example = source.make(InputRequest(batch_size=1, sides=sides, use="inference", seed=0))
    return batch_size_of(tensors_within(example))
