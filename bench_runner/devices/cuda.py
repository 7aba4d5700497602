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
_LEAST_FREE_SHARE = 0.1  # of a card's memory, below which it is crowded


class Cuda(Device):
    """One GPU. `api` is `torch.cuda`, or a test's stand-in for it."""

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
        feature = _ampere_feature(precision)
        if feature and self._properties.major < AMPERE:
            raise Unsupported(f"{feature} needs an Ampere or later GPU, which the {self._properties.name} is not.")
        if precision.tf32 and not self.has_tf32:
            raise Unsupported(f"TF32 is NVIDIA's, and the {self._properties.name} runs under ROCm.")
        torch.backends.cudnn.benchmark = cudnn_benchmark
        set_tf32(precision.tf32)

    def random_state(self) -> torch.Tensor:
        return torch.cat([super().random_state(), self._api.get_rng_state(self._index)])

    def is_crowded(self) -> bool:
        free, total = self._api.mem_get_info(self._index)
        # cuDNN catches the failed allocation of a workspace, and goes on to its next best plan.
        return bool(free < _LEAST_FREE_SHARE * total or self._api.memory_stats(self._index).get("num_ooms"))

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

        watch = MemoryWatch(begin_step)
        profiler = profile(profile_memory=True, use_kineto=True)
        with ExitStack() as profiling:
            yield watch
        self.synchronize()
        if profiler.kineto_results:
            watch.events = profiler.kineto_results.experimental_event_tree()
        watch.peak_bytes = self._api.max_memory_allocated(self._index)
        watch.reserved_bytes = self._api.max_memory_reserved(self._index)
        watch.context_bytes = self._context_bytes()

    def _context_bytes(self) -> int | None:
        """Returns what this process now holds on the card outside torch's allocator.

        The device-wide figure would include other processes, so this is None unless NVML lists ours.
        """
        process_bytes = Card(self.uuid).process_bytes()
        if process_bytes is None:
            return None
        return process_bytes - self._api.memory_reserved(self._index)

    def limit_memory(self, limit_bytes: int) -> None:
        """Limits torch's allocator to what a card of that size would have left beside the context."""
        self.synchronize()  # which makes the context
        context_bytes = self._context_bytes()
        if context_bytes is None:
            context_bytes = ASSUMED_CONTEXT_BYTES
        share = (limit_bytes - context_bytes) / self._properties.total_memory
        self._api.set_per_process_memory_fraction(min(1.0, max(0.0, share)), self._index)

    def watch_from_outside(self, step: Callable[[], object], drop: Callable[[], None]) -> MemoryWatch:
        """Returns torch's figures plus the runtime's peak.

        A runtime keeps what its step needed, so its peak is what the driver gets back when it is dropped.
        """
        with self.watch_memory() as watch:
            gc.collect()
            watch.begin_step()
            step()
        before_drop = self._bytes_outside_torch()
        drop()
        runtime_bytes = max(0, before_drop - self._bytes_outside_torch())
        assert watch.peak_bytes is not None and watch.reserved_bytes is not None
        context_bytes = watch.context_bytes
        if context_bytes:
            context_bytes -= runtime_bytes
        return MemoryWatch(
            begin_step=watch.begin_step,
            peak_bytes=watch.peak_bytes + runtime_bytes,
            reserved_bytes=watch.reserved_bytes + runtime_bytes,
            context_bytes=context_bytes,
        )

    def _bytes_outside_torch(self) -> int:
        """Returns all that is in use on the card, by any process, less what torch's allocator holds in this one."""
        gc.collect()
        self.synchronize()
        free, total = self._api.mem_get_info(self._index)
        return int(total - free - self._api.memory_reserved(self._index))

    @property
    def uuid(self) -> str:
        return str(self._properties.uuid)

    def describe(self) -> Figures:
        return _describe_gpu(self._api, self._index)


def find_gpus(api: Any = torch.cuda) -> Accelerators:
    """Returns the columns of each GPU that torch can use, or else why there is none.

    It makes no CUDA context, which a full or exclusive card would refuse.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cards = []
        if api.is_available():
            api.init()  # Until then the count is NVML's, which can differ from CUDA's.
            cards = [_describe_gpu(api, index) for index in range(api.device_count())]
    if cards:
        reason = None
    elif not torch.backends.cuda.is_built():
        reason = f"torch {torch.__version__} is a build without CUDA"
    elif caught:
        reason = str(caught[0].message).splitlines()[0]
    else:
        reason = "torch sees no GPU"
    return {"cards": cards, "reason": reason}


def _ampere_feature(precision: Precision) -> str | None:
    """Returns what a precision uses that GPUs before Ampere lack."""
    if precision.tf32:
        return "TF32"
    if "bf16" in (precision.weights, precision.autocast):
        return "bf16"
    return None


def _has_tf32(properties: Any) -> bool:
    """Returns whether a GPU is NVIDIA's, from Ampere on. ROCm answers to `cuda` too, with numbers of its own."""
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
