"""Refuses a machine or a release that an export cannot run on, and names the cause.

It imports torch only to ask about torch or a GPU.
"""

import importlib.metadata
import platform
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from bench_runner.status import Unsupported

_INSTRUCTIONS = re.compile(r"\b(?:avx|amx|fma|f16c|bmi|sve|bf16|i8mm|asimd)\w*")


def release_of(package: str) -> str | None:
    if package == "python":
        return platform.python_version()
    try:
        if package == "torch":
            release = str(importlib.import_module("torch").__version__)
        else:
            release = importlib.metadata.version(package)
    except ModuleNotFoundError:
        return None
    return release.partition("+")[0]


def _series(name: str, release: str) -> list[int]:
    """The numbers of a release that must match: the first two, or all for TensorRT, whose engines need that."""
    numbers = [int(number) for number in re.findall(r"\d+", release)]
    return numbers if name == "tensorrt" else numbers[:2]


def packages(
    least: Mapping[str, str] = {}, exactly: Mapping[str, str] = {}, listed_in: str = "requirements.txt"
) -> None:
    """Raises Unsupported unless these packages are installed, in at least or exactly these releases."""
    install = f"Run `pip install -r {listed_in}` in the export's folder, or export again on this machine."
    for name, wanted in {**least, **exactly}.items():
        installed = release_of(name)
        if installed is None:
            raise Unsupported(f"This export needs {name} {wanted}, which is not installed. {install}")
        installed_series = _series(name, installed)
        wanted_series = _series(name, wanted)
        if installed_series < wanted_series or (name in exactly and installed_series != wanted_series):
            fix = "Use that Python, or export again with this one." if name == "python" else install
            later = "" if name in exactly else " or later"
            raise Unsupported(f"This export needs {name} {wanted}{later}, and this is {name} {installed}. {fix}")


def features_of(device: str) -> list[str]:
    """The architecture and instruction sets that machine code for this device may rely on."""
    if device.startswith("cuda"):
        import torch

        return [platform.machine(), "sm_{}{}".format(*torch.cuda.get_device_capability(device))]
    cpuinfo = Path("/proc/cpuinfo")
    instructions = _INSTRUCTIONS.findall(cpuinfo.read_text()) if cpuinfo.exists() else []
    return [platform.machine(), *sorted(set(instructions))]


def device(name: str, features: Sequence[str] = ()) -> None:
    """Raises Unsupported unless this machine has that device, with those features."""
    if name.startswith("cuda"):
        _require_gpu(name)
    missing = [feature for feature in features if feature not in features_of(name)]
    if missing:
        raise Unsupported(
            f"This export was compiled for a device with {', '.join(missing)}, which this one lacks. "
            "Export it again here."
        )


def _require_gpu(name: str) -> None:
    import torch

    if (torch.device(name).index or 0) >= torch.cuda.device_count():
        raise Unsupported(
            f"This export runs on the GPU {name}, and torch {torch.__version__} sees "
            f"{torch.cuda.device_count() or 'none'} here. For a CPU, measure and export with device=cpu."
        )
