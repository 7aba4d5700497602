"""Has a process of its own measure what the script's devices can do."""

import json
import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from bench_runner.core.errors import BenchError
from bench_runner.profiling.layers.costs import Runtime

_SECONDS = 1.5
_TIMEOUT_S = 120  # Importing torch can take long on a network's file system.


class CeilingsError(BenchError):
    """The ceilings could not be measured."""


@dataclass(frozen=True, kw_only=True)
class DeviceRates:
    flops_per_s: dict[str, float]  # by type, the best of products and convolutions
    matmul_flops_per_s: dict[str, float] = field(default_factory=dict)
    bytes_per_s: float  # of main memory
    cache_bytes_per_s: float
    new_bytes_per_s: float  # into memory that was just allocated


def measure_rates(runtime: Runtime, dtypes: dict[str, list[str]], seconds: float = _SECONDS) -> dict[str, DeviceRates]:
    """Returns the rates of each device in `dtypes`, in those of its types that it can multiply."""
    request = {
        "torch_folder": runtime.torch_folder,
        "cores": runtime.cores,
        "threads": runtime.threads,
        "dtypes": dtypes,
        "seconds": seconds,
    }
    words = [runtime.python, str(Path(__file__).with_name("probe.py")), json.dumps(request)]
    try:
        done = subprocess.run(
            words,
            env=os.environ | runtime.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
        )
    except OSError as error:
        raise CeilingsError(f"{runtime.python} did not start: {error.strerror}") from error
    except subprocess.TimeoutExpired as error:
        raise CeilingsError(f"the measurement took more than {_TIMEOUT_S} s") from error
    answers = [line for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode or not answers:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise CeilingsError(last_line or f"the measurement ended with code {done.returncode}")
    return {device: _device_rates(rates) for device, rates in json.loads(answers[-1]).items()}


def _device_rates(rates: dict[str, float]) -> DeviceRates:
    memory = rates.pop("memory")
    cache = rates.pop("cache")
    new_memory = rates.pop("new_memory")
    best: dict[str, float] = {}
    for figure, rate in rates.items():
        dtype = figure.removesuffix(" convolution")
        best[dtype] = max(rate, best.get(dtype, 0.0))
    return DeviceRates(
        flops_per_s=best,
        matmul_flops_per_s={dtype: rates[dtype] for dtype in best if dtype in rates},
        bytes_per_s=memory,
        cache_bytes_per_s=max(cache, memory),
        new_bytes_per_s=min(new_memory, memory),
    )
