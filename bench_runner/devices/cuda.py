"""An NVIDIA GPU as a device. Every call names the GPU's index, since a bare call means the current one."""

import gc
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.autograd.profiler import profile, record_function

from bench_runner.config.precision import Precision
from bench_runner.core.columns import Figures
from bench_runner.devices.device import STEP_BEGINS, Device, MemoryWatch
from bench_runner.devices.nvml import Card
from bench_runner.devices.spec import ASSUMED_CONTEXT_BYTES
from bench_runner.portable.switches import set_tf32
from bench_runner.protocol import Accelerators
from bench_runner.status import Unsupported

AMPERE = 8  # the first compute capability with TF32 and bf16
_FREE_MARGIN = 0.1


class Cuda(Device):
    is_asynchronous = True
    collectives = "nccl"
    outside_method = "driver"
    profiler_activity = torch.profiler.ProfilerActivity.CUDA

    @classmethod
    def find(cls) -> Accelerators:
        return find_gpus()

    def __init__(self, index: int, api: Any = torch.cuda, clock: Callable[[], float] = time.perf_counter) -> None:
        super().__init__(clock)
        self.torch_device = torch.device("cuda", index)
        self._index = index
        self._api = api
        api.set_device(index)  # for a model that says .cuda() itself
        self._properties = api.get_device_properties(index)
        self.has_tf32 = _has_tf32(self._properties)

    def synchronize(self) -> None:
        self._api.synchronize(self._index)

    def mark(self) -> Any:
        event = self._api.Event(enable_timing=True)
        event.record(self._api.current_stream(self._index))
        return event

    def between(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end)) / 1000

    @contextmanager
    def side_stream(self) -> Iterator[Callable[[], None]]:
        self._api.set_device(self._index)  # A new thread starts on device 0.
        stream = self._api.Stream(self._index)
        with self._api.stream(stream):
            yield stream.synchronize

    def adopt(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            if tensor.is_cuda:
                tensor.record_stream(self._api.current_stream(self._index))

    def set_up(self, precision: Precision, cudnn_benchmark: bool) -> None:
        wanted = "TF32" if precision.tf32 else "bf16" if "bf16" in (precision.weights, precision.autocast) else None
        if wanted and self._properties.major < AMPERE:
            raise Unsupported(f"{wanted} needs an Ampere or later GPU, which the {self._properties.name} is not.")
        if precision.tf32 and not self.has_tf32:
            raise Unsupported(f"TF32 is NVIDIA's, and the {self._properties.name} runs under ROCm.")
        torch.backends.cudnn.benchmark = cudnn_benchmark
        set_tf32(precision.tf32)

    def random_state(self) -> torch.Tensor:
        return torch.cat([super().random_state(), self._api.get_rng_state(self._index)])

    def is_crowded(self) -> bool:
        free, total = self._api.mem_get_info(self._index)
        # cuDNN catches the failed allocation of a workspace, and goes on to its next best plan.
        return bool(free < _FREE_MARGIN * total or self._api.memory_stats(self._index).get("num_ooms"))

    @contextmanager
    def watch_memory(self) -> Iterator[MemoryWatch]:
        def begin_step() -> None:
            self.synchronize()
            self._api.empty_cache()  # or what the first step tried out would count as reserved
            self._api.reset_peak_memory_stats(self._index)
            watch.before_step_bytes = self._api.memory_allocated(self._index)
            profiling.enter_context(profiler)
            with record_function(STEP_BEGINS):
                pass

        watch, profiler = MemoryWatch(begin_step), profile(profile_memory=True, use_kineto=True)
        with ExitStack() as profiling:
            yield watch
        self.synchronize()
        watch.events = profiler.kineto_results.experimental_event_tree() if profiler.kineto_results else ()
        watch.peak_bytes = self._api.max_memory_allocated(self._index)
        watch.reserved_bytes = self._api.max_memory_reserved(self._index)
        # The device-wide figure would include other processes, so this is null unless NVML lists ours.
        if (process_bytes := Card(self.uuid).own_bytes()) is not None:
            watch.context_bytes = process_bytes - self._api.memory_reserved(self._index)

    def limit_memory(self, limit_bytes: int) -> None:
        """A card of that size would have to hold the context too."""
        self.synchronize()  # which makes the context
        own = Card(self.uuid).own_bytes()
        context = ASSUMED_CONTEXT_BYTES if own is None else own - self._api.memory_reserved(self._index)
        share = (limit_bytes - context) / self._properties.total_memory
        self._api.set_per_process_memory_fraction(min(1.0, max(0.0, share)), self._index)

    def watch_from_outside(self, step: Callable[[], object], drop: Callable[[], None]) -> MemoryWatch:
        """A runtime keeps what its step needed, so its peak is what the driver gets back when it is dropped."""

        def outside_torch() -> int:
            gc.collect()
            self.synchronize()
            free, total = self._api.mem_get_info(self._index)
            return int(total - free - self._api.memory_reserved(self._index))

        with self.watch_memory() as watch:
            gc.collect()
            watch.begin_step()
            step()
        held = outside_torch()
        drop()
        freed = max(0, held - outside_torch())
        assert watch.peak_bytes is not None and watch.reserved_bytes is not None
        context = watch.context_bytes and watch.context_bytes - freed
        return MemoryWatch(watch.begin_step, watch.peak_bytes + freed, None, watch.reserved_bytes + freed, context)

    @property
    def uuid(self) -> str:
        return str(self._properties.uuid)

    def describe(self) -> Figures:
        return _describe_gpu(self._api, self._index)


def find_gpus(api: Any = torch.cuda) -> Accelerators:
    """The columns of each GPU that torch can use, and why there is none if so.

    It makes no CUDA context, which a full or exclusive card would refuse.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if is_available := api.is_available():
            api.init()  # Until then the count is NVML's, which can differ from CUDA's.
        cards = [_describe_gpu(api, index) for index in range(api.device_count() if is_available else 0)]
    if not torch.backends.cuda.is_built():
        reason = f"torch {torch.__version__} is a build without CUDA"
    else:
        reason = str(caught[0].message).splitlines()[0] if caught else "torch sees no GPU"
    return {"cards": cards, "reason": None if cards else reason}


def _has_tf32(properties: Any) -> bool:
    """ROCm answers to `cuda` too, with numbers of its own."""
    return bool(properties.major >= AMPERE and not torch.version.hip)


def _describe_gpu(api: Any, index: int) -> Figures:
    properties = api.get_device_properties(index)
    return {
        "device": f"cuda:{index}",
        "device_name": properties.name,
        "device_uuid": str(properties.uuid),
        "device_memory_bytes": properties.total_memory,
        "has_tf32": _has_tf32(properties),
        "driver_version": Card(str(properties.uuid)).driver_version(),
    }
