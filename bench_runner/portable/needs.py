"""Refuses a machine or a release that an export cannot run on, and names the cause."""

import importlib.metadata
import platform
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from bench_runner.status import Unsupported

_FIX = "Run `pip install -r requirements.txt` in the export's folder, or export again on this machine."
_INSTRUCTIONS = re.compile(r"\b(?:avx|amx|fma|f16c|bmi|sve|bf16|i8mm|asimd)\w*")


def release_of(package: str) -> str | None:
    if package == "python":
        return platform.python_version()
    try:
        return str(torch.__version__ if package == "torch" else importlib.metadata.version(package)).partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        return None


def _series(name: str, release: str) -> list[int]:
    """The first two numbers. An engine of TensorRT loads only in the very release that built it."""
    return [int(number) for number in re.findall(r"\d+", release)[: None if name == "tensorrt" else 2]]


def packages(least: Mapping[str, str] = {}, exactly: Mapping[str, str] = {}) -> None:
    for name, wanted in {**least, **exactly}.items():
        if (found := release_of(name)) is None:
            raise Unsupported(f"This export needs {name} {wanted}, which is not installed. {_FIX}")
        ours, theirs = _series(name, found), _series(name, wanted)
        if ours < theirs or (name in exactly and ours != theirs):
            fix = "Use that Python, or export again with this one." if name == "python" else _FIX
            later = "" if name in exactly else " or later"
            raise Unsupported(f"This export needs {name} {wanted}{later}, and this is {name} {found}. {fix}")


def features_of(device: str) -> list[str]:
    """What machine code that is built here may rely on."""
    own = torch.device(device)
    if own.type == "cuda":
        return [platform.machine(), "sm_{}{}".format(*torch.cuda.get_device_capability(own))]
    listing = Path("/proc/cpuinfo")
    return [platform.machine(), *sorted(set(_INSTRUCTIONS.findall(listing.read_text() if listing.exists() else "")))]


def device(name: str, features: Sequence[str] = ()) -> None:
    own = torch.device(name)
    if own.type == "cuda" and (own.index or 0) >= (count := torch.cuda.device_count()):
        raise Unsupported(
            f"This export runs on the GPU {name}, and torch {torch.__version__} sees {count or 'none'} here. "
            "For a CPU, measure and export with device=cpu."
        )
    if missing := [feature for feature in features if feature not in features_of(name)]:
        raise Unsupported(
            f"This export was compiled for a device with {', '.join(missing)}, which this one lacks. "
            "Export it again here."
        )
