"""Finds the line of the model's own code behind an operator or an error."""

import inspect
import re
import traceback
from collections.abc import Iterable
from pathlib import Path

import torch
from torch.fx import Node

_NOT_THE_MODELS = tuple(f"{Path(file).parent}/" for file in (torch.__file__, __file__))
_LIBRARY = re.compile(r"^<|/(einops|beartype|numpy)/|/contextlib\.py$|/bench_runner/(?!models/nets/)")
_FRAME = re.compile(r'File "(.+?)", line (\d+)')
UNKNOWN = "a line that is not known"


def _innermost(frames: Iterable[tuple[str, int | str | None]]) -> str:
    """The last of the frames that lies in the model's code, as file:line."""
    for file, line in reversed(list(frames)):
        if not (file.startswith(_NOT_THE_MODELS) or _LIBRARY.search(file)):
            return f"{file}:{line}"
    return UNKNOWN


def current_line() -> str:
    frames = list(traceback.walk_stack(inspect.currentframe()))
    return _innermost((frame.f_code.co_filename, line) for frame, line in reversed(frames))


def line_of_error(error: BaseException) -> str:
    return _innermost((frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__))


def line_of_node(node: Node) -> str:
    return _innermost(_FRAME.findall(node.meta.get("stack_trace") or ""))
