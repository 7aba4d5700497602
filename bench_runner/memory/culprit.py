"""Says what was being allocated when memory ran out."""

import re
from collections.abc import Sequence
from pathlib import Path
from traceback import walk_tb
from types import FrameType

import torch
from torch import nn

import bench_runner
from bench_runner.core import units
from bench_runner.models.module_marks import label_of

_SIZE = re.compile(r"(?:[Tt]ried|Unable) to allocate ([\d.]+) (bytes|[KMGT]iB)")
_NOT_THE_USERS = tuple(str(Path(str(package.__file__)).parent) for package in (torch, bench_runner))
_NETS = str(Path(bench_runner.__file__).parent / "models" / "nets")
# What it means if the traceback goes through one of these functions, of PyTorch or of this package.
_PURPOSES = {
    "_engine_run_backward": "in the backward pass",
    "update": "in the optimizer's update",
    "make_workload": "for the inputs",
    "load_model": "for the weights",
    "host_zeros": "for the track's stems, which suite.track.stream=true does without",
    "_load_mix": "for the track, which suite.track.stream=true does without",
}


def describe_allocation(error: BaseException) -> str:
    """Returns a sentence with the size, the module, the purpose and the user's line, or "" if none is known."""
    frames = list(walk_tb(error.__traceback__))
    details = [_size_in(str(error)), _innermost_module([frame for frame, _ in frames])]
    users_line = ""
    for frame, line_number in frames:
        file = frame.f_code.co_filename
        if file.startswith(_NETS) or not file.startswith((*_NOT_THE_USERS, "<")):
            users_line = f"at {Path(file).name}:{line_number}"
        else:
            details.append(_PURPOSES.get(frame.f_code.co_name, ""))
    text = " ".join(filter(None, [*details, users_line]))
    if not text:
        return ""
    return f"It was allocating {text}."


def _size_in(message: str) -> str:
    """Returns the size that an allocator's message names."""
    match = _SIZE.search(message)
    if not match:
        return ""
    number, unit = match.groups()
    return units.size(float(number) * units.parse_size(f"1{unit.replace('bytes', 'B')}"))


def _innermost_module(frames: Sequence[FrameType]) -> str:
    """Returns the module that was being called, by its name in the outermost one."""
    called = [frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "_call_impl"]
    modules = [module for module in called if isinstance(module, nn.Module)]
    if not modules:
        return ""
    name = next((name for name, module in modules[0].named_modules() if module is modules[-1]), "")
    return f"in {label_of(name, modules[-1])}"
