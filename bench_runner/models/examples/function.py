"""An example that the user's own function makes."""

import inspect
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench_runner.config.chunk import Chunk
from bench_runner.models.examples.resizing import items_of
from bench_runner.models.examples.source import ExampleSource, InputRequest
from bench_runner.models.state import seed_everything
from bench_runner.models.user_code import add_import_folder, import_target
from bench_runner.portable.arguments import tensors_within

_SIZES = ("batch_size", "chunk_size")


class UsersExample(ExampleSource):
    """Its first two parameters get the batch and the chunk, unless their names say otherwise."""

    def __init__(self, target: str) -> None:
        self._target, found = target, import_target(target)
        self._function: Callable[..., Any] = found if callable(found) else lambda: found
        parameters = inspect.signature(self._function).parameters.values()
        named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        self._parameters = {one.name: one for one in named if one.name in _SIZES}
        for size, one in zip(_SIZES, named, strict=False):
            if one.name not in _SIZES and (one.default is one.empty or size[:5] in one.name):
                self._parameters.setdefault(size, one)
        self.takes_batch, self.takes_chunk = (size in self._parameters for size in _SIZES)

    def make(self, asked: InputRequest) -> Any:
        chunk = asked.sides[0] if len(asked.sides) == 1 else asked.sides or None
        sizes = dict(zip(_SIZES, (asked.batch_size, chunk), strict=True))
        own = {
            one.name: sizes[size]
            for size, one in self._parameters.items()
            if sizes[size] is not None or one.default is one.empty
        }
        seed_everything((asked.seed + asked.call) % 2**32)
        try:
            return self._function(**own)
        except (TypeError, ValueError, RuntimeError) as error:
            if None in own.values():
                raise ValueError(f"{self._target} fails with no chunk size, so give chunk_size: {error}") from error
            raise


def own_batch_size(target: str, folders: str, chunk_size: int | str | None) -> int | None:
    """For planning. None if the function takes one. `folders` has the working folder and `model.root`, as JSON."""
    workdir, root = json.loads(folders)
    os.chdir(workdir)
    if root:
        add_import_folder(Path(root))
    source = UsersExample(target)
    sides = Chunk.parse(chunk_size).sides if chunk_size else ()
    return None if source.takes_batch else items_of(tensors_within(source.make(InputRequest(1, sides, "inference", 0))))
