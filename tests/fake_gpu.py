"""A stand-in for torch.cuda: GPUs that work asynchronously, on a clock that only waiting moves."""

import math
from types import SimpleNamespace

import torch

from bench_runner.devices.cuda import Cuda

MIB = 2**20
_SEGMENT_BYTES = 2 * MIB


class FakeCuda:
    """Like torch's allocator, it reserves memory in whole segments and keeps what is freed until `empty_cache`."""

    def __init__(self, count=2, major=9):
        self.now = 0.0
        self.major = major
        self.current = 0
        self.busy_until = [0.0] * count
        self.allocated = [0] * count
        self.peak_allocated = [0] * count
        self.reserved = [0] * count
        self.peak_reserved = [0] * count
        self.outside = [0] * count  # what other allocators and other programs hold
        self.touched = set()

    def device(self, index):
        device = Cuda(index, self, lambda: self.now)
        device.torch_device = torch.device("cpu")  # where the tensors really are
        return device

    def launch(self, index, seconds):
        self.busy_until[index] = max(self.busy_until[index], self.now) + seconds

    def allocate(self, index, count):
        """A negative count frees."""
        self.allocated[index] += count
        self.reserved[index] = max(self.reserved[index], _in_whole_segments(self.allocated[index]))
        self.peak_allocated[index] = max(self.peak_allocated[index], self.allocated[index])
        self.peak_reserved[index] = max(self.peak_reserved[index], self.reserved[index])

    def allocate_briefly(self, index, count):
        self.allocate(index, count)
        self.allocate(index, -count)

    def _use(self, index):
        # Like torch, a call that names no device means the current one. Here that is always 0.
        self.touched.add(index or 0)
        return index or 0

    def set_device(self, index):
        self.current = index

    def get_device_properties(self, index=None):
        self._use(index)
        return SimpleNamespace(name="Fake GPU", major=self.major, uuid=f"0000-{index}", total_memory=2**33)

    def synchronize(self, index=None):
        self.now = max(self.now, self.busy_until[self._use(index)])

    def current_stream(self, index=None):
        return self._use(index)

    def Event(self, enable_timing=False):
        assert enable_timing
        return _Event(self)

    def mem_get_info(self, index=None):
        return 2**33 - self.memory_reserved(index) - self.outside[self._use(index)], 2**33

    def memory_stats(self, index=None):
        return {"num_ooms": 0}

    def get_rng_state(self, index=None):
        return torch.zeros(16, dtype=torch.uint8)

    def empty_cache(self):
        self.reserved = [_in_whole_segments(count) for count in self.allocated]

    def reset_peak_memory_stats(self, index=None):
        index = self._use(index)
        self.peak_allocated[index] = self.allocated[index]
        self.peak_reserved[index] = self.reserved[index]

    def memory_allocated(self, index=None):
        return self.allocated[self._use(index)]

    def max_memory_allocated(self, index=None):
        return self.peak_allocated[self._use(index)]

    def memory_reserved(self, index=None):
        return self.reserved[self._use(index)]

    def max_memory_reserved(self, index=None):
        return self.peak_reserved[self._use(index)]


def _in_whole_segments(count):
    return math.ceil(count / _SEGMENT_BYTES) * _SEGMENT_BYTES


class _Event:
    def __init__(self, cuda):
        self.cuda = cuda

    def record(self, stream=None):
        self.at = max(self.cuda.now, self.cuda.busy_until[self.cuda._use(stream)])

    def elapsed_time(self, end):
        if end.at > self.cuda.now:
            raise RuntimeError("CUDA error: device not ready")
        return (end.at - self.at) * 1000


CUDA = None  # set by the test


class Launches(torch.nn.Module):
    """Returns at once, while its GPU works on for 20 ms forward and as long backward.

    Each step after the first leaves the allocator with four different figures:

    |           | now        | at the peak         |
    | allocated | 1000 bytes | 64 MiB + 1000 bytes |
    | reserved  | 10 MiB     | 66 MiB              |
    """

    def __init__(self, index):
        super().__init__()
        self.index = index
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.is_tuned = False
        CUDA.allocate(index, 1000)

    def forward(self, x):
        if self.is_tuned:
            CUDA.allocate_briefly(self.index, 64 * MIB)
            CUDA.empty_cache()  # as some models do between their stages
            CUDA.allocate_briefly(self.index, 8 * MIB)
        else:
            CUDA.allocate_briefly(self.index, 1024 * MIB)  # as cuDNN's autotuner does in the first step
            self.is_tuned = True
        CUDA.launch(self.index, 0.02)
        y = x * self.weight
        if y.requires_grad:
            y.register_hook(lambda _: CUDA.launch(self.index, 0.02))
        return y
