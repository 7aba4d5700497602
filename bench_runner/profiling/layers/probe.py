"""Measures a device's peak FLOPs and bandwidths. It runs as a program, in the script's interpreter.

Each figure is the best of many short runs, which are spread over the whole measurement.
A busy host can only slow a run down, and seldom slows down all of them.
"""

import itertools
import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

MIB = 2**20
_RUN_S = 0.002  # long enough for the clock and for waking threads, and shorter than a scheduler's slice
_MATRIX_SIDES = (128, 256, 512, 1024, 2048, 4096, 8192)
_LEAST_ROUNDS = 3


@dataclass
class Trial:
    figure: str  # that the rate counts towards
    amount: float  # FLOPs or bytes, of one call
    function: Callable[[], object]
    calls: int = 1  # in one run


class Probe:
    def __init__(self, device: str, threads: int) -> None:
        import torch  # only now, since its libraries read the cores as they load

        self._torch: Any = torch
        self._device = torch.device(device)
        self._threads = threads
        self._is_cpu = self._device.type == "cpu"
        self.rates: dict[str, float] = {}
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)

    def measure(self, dtypes: list[str], seconds: float) -> None:
        """A type without a working product on this device gets no figure."""
        self._torch.ones(1, device=self._device)  # This starts CUDA.
        deadline_s = time.perf_counter() + seconds
        trials = list(self._memory_trials())
        for dtype in dtypes:
            for make_trial in self._products(dtype):
                with suppress(RuntimeError, AttributeError, TypeError):
                    trials += self._large_enough(make_trial)
        rounds = 0
        while rounds < _LEAST_ROUNDS or time.perf_counter() < deadline_s:
            for trial in trials:
                self._run(trial)
            rounds += 1

    def _run(self, trial: Trial) -> float:
        """Returns the time of one call."""
        if not trial.figure.endswith("memory"):
            trial.function()  # This fills the caches.
        self._wait()
        start_s = time.perf_counter()
        for _ in range(trial.calls):
            trial.function()
        self._wait()
        call_s = (time.perf_counter() - start_s) / trial.calls
        trial.calls = max(1, round(_RUN_S / call_s))
        self.rates[trial.figure] = max(self.rates.get(trial.figure, 0.0), trial.amount / call_s)
        return call_s

    def _wait(self) -> None:
        if not self._is_cpu:
            self._torch.cuda.synchronize(self._device)

    def _large_enough(self, make_trial: Callable[[int], Trial]) -> list[Trial]:
        """Returns the trials of the first size whose call fills a run, and of the size below."""
        trials = []
        for side in _MATRIX_SIDES:
            trials.append(make_trial(side))
            if min(self._run(trials[-1]), self._run(trials[-1])) > _RUN_S:
                break
        return trials[-2:]

    def _products(self, dtype: str) -> list[Callable[[int], Trial]]:
        """On a CPU, products and convolutions use different libraries, and either may be the faster."""
        if dtype == "int8" and self._is_cpu:
            return [self._quantized_linear, partial(self._matmul, dtype)]
        if self._is_cpu and dtype in ("float32", "bfloat16", "float16"):
            return [partial(self._matmul, dtype), partial(self._convolution, dtype)]
        return [partial(self._matmul, dtype)]

    def _random(self, dtype: str, *shape: int) -> Any:
        """A GPU multiplies constants faster than real data, since they draw less power."""
        values = self._torch.rand(*shape, device=self._device) * 8 - 4
        return values.to(getattr(self._torch, dtype.replace("tf32", "float32")))

    def _matmul(self, dtype: str, side: int) -> Trial:
        torch = self._torch
        left = self._random(dtype, side, side)
        right = self._random(dtype, side, side).t()
        if dtype == "int8":
            multiply = partial(torch._int_mm, left, right)
        elif dtype.startswith("float8"):
            scale = torch.ones((), device=self._device)
            multiply = partial(torch._scaled_mm, left, right, scale_a=scale, scale_b=scale, out_dtype=torch.bfloat16)
        else:
            multiply = partial(torch.mm, left, right, out=torch.empty_like(left))

        def function() -> None:
            torch.backends.cuda.matmul.allow_tf32 = dtype == "tf32"
            multiply()

        return Trial(dtype, 2 * side**3, function)

    def _convolution(self, dtype: str, side: int) -> Trial:
        """oneDNN convolves directly, so it does all the operations that are counted."""
        torch = self._torch
        batch = max(1, side**3 // 256**3)
        x = self._random(dtype, batch, 64, 34, 34).contiguous(memory_format=torch.channels_last)
        weight = self._random(dtype, 64, 64, 3, 3).contiguous(memory_format=torch.channels_last)
        return Trial(f"{dtype} convolution", 2 * batch * 32 * 32 * weight.numel(), partial(torch.conv2d, x, weight))

    def _quantized_linear(self, side: int) -> Trial:
        torch = self._torch
        weight = torch.quantize_per_tensor(self._random("float32", side, side), 0.1, 0, torch.qint8)
        x = torch.quantize_per_tensor(self._random("float32", side, side), 0.1, 64, torch.quint8)
        packed = torch.ops.quantized.linear_prepack(weight, None)
        return Trial("int8", 2 * side**3, partial(torch.ops.quantized.linear, x, packed, 1.0, 0))

    def _memory_trials(self) -> Iterator[Trial]:
        """Bytes that are read and bytes that are written both count."""
        torch = self._torch
        size = self._beyond_caches_bytes()
        data = torch.ones(size // 4, device=self._device)
        # Each call takes the next part, which the others have long pushed out of the caches.
        part_bytes = 32 * MIB * self._threads if self._is_cpu else size
        parts = itertools.cycle(data.chunk(max(1, size // part_bytes)))
        part_bytes = next(parts).nbytes
        yield Trial("memory", 2 * part_bytes, lambda: next(parts).neg_())
        yield Trial("memory", part_bytes, lambda: torch.Tensor.copy_(*next(parts).chunk(2)))
        yield Trial("memory", part_bytes, lambda: next(parts).sum())
        # On a CPU, the system has to find and clear each page of a large new tensor.
        large = data[: 10 * MIB]
        for _ in range(_LEAST_ROUNDS):
            self._run(Trial("new_memory", 2 * large.nbytes, large.neg))
        cached_sizes = [4 * MIB, 16 * MIB]
        if self._is_cpu:
            cached_sizes = [MIB // 4 * self._threads, MIB * self._threads]
        for cached_size in cached_sizes:
            cached = data[: cached_size // 4]
            yield Trial("cache", 2 * cached.nbytes, cached.neg_)

    def _beyond_caches_bytes(self) -> int:
        if not self._is_cpu:
            free, _ = self._torch.cuda.mem_get_info(self._device)
            return min(1024, free // 4 // MIB) * MIB
        return min(1024, max(256, 4 * _last_level_cache_bytes() // MIB)) * MIB


def _last_level_cache_bytes() -> int:
    """Returns the sum over the caches of the cores that this process may use, or 0 if the system does not tell."""
    sizes = {}
    with suppress(OSError, ValueError, AttributeError):
        for core in os.sched_getaffinity(0):
            cache = Path(f"/sys/devices/system/cpu/cpu{core}/cache/index3")
            kibibytes = int((cache / "size").read_text().strip().removesuffix("K"))
            sizes[(cache / "shared_cpu_list").read_text()] = kibibytes * 1024
    return sum(sizes.values())


def main(request: dict[str, Any]) -> None:
    warnings.simplefilter("ignore")
    sys.path[0] = request["torch_folder"]
    if request["cores"]:
        with suppress(OSError):
            os.sched_setaffinity(0, request["cores"])
    rates = {}
    for device, dtypes in request["dtypes"].items():
        probe = Probe(device, request["threads"])
        probe.measure(dtypes, request["seconds"] / len(request["dtypes"]))
        rates[device] = probe.rates
    print(json.dumps(rates), flush=True)
    os._exit(0)  # Unloading torch takes a while.


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
