"""Says what was being allocated when memory ran out."""

import re
from pathlib import Path
from traceback import walk_tb

import torch
from torch import nn

import bench_runner
from bench_runner.core import units
from bench_runner.models.module_marks import label_of

_SIZE = re.compile(r"(?:[Tt]ried|Unable) to allocate ([\d.]+) (bytes|[KMGT]iB)")
_NOT_THE_USERS = tuple(str(Path(str(package.__file__)).parent) for package in (torch, bench_runner))
_NETS = str(Path(bench_runner.__file__).parent / "models" / "nets")
_STAGES = {
    "_engine_run_backward": "in the backward pass",
    "update": "in the optimizer's update",
    "make_batch": "for the inputs",
    "load_model": "for the weights",
    "host_zeros": "for the track's stems, which suite.track.stream=true does without",
    "_load_mix": "for the track, which suite.track.stream=true does without",
}


def describe_allocation(error: BaseException) -> str:
    frames = list(walk_tb(error.__traceback__))
    words = ["It was allocating"]
    if found := _SIZE.search(str(error)):
        words.append(units.size(float(found[1]) * units.parse_size(f"1{found[2].replace('bytes', 'B')}")))
    selves = (frame.f_locals.get("self") for frame, _ in frames if frame.f_code.co_name == "_call_impl")
    if modules := [module for module in selves if isinstance(module, nn.Module)]:
        name = next((name for name, module in modules[0].named_modules() if module is modules[-1]), "")
        words.append(f"in {label_of(name, modules[-1])}")
    lines = []
    for frame, line in frames:
        file = frame.f_code.co_filename
        if file.startswith(_NETS) or not file.startswith((*_NOT_THE_USERS, "<")):
            lines.append(f"at {Path(file).name}:{line}")
        elif frame.f_code.co_name in _STAGES:
            words.append(_STAGES[frame.f_code.co_name])
    return " ".join([*words, *lines[-1:]]) + "." if words[1:] or lines else ""
