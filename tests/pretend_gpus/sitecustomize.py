"""With this folder on PYTHONPATH, real workers find the GPUs that PRETEND_GPUS names, and compute on the CPU.

The cards whose numbers PRETEND_FULL lists refuse a context.
"""

import os
import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

if "fork_server" in " ".join(sys.orig_argv):
    from bench_runner.devices import cpu, cuda

    names = os.environ["PRETEND_GPUS"].split(",")
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = [int(number.removeprefix("GPU-card-")) for number in mask.split(",")] if mask else range(len(names))

    class Pretend(cpu.Cpu):
        def __init__(self, index):
            super().__init__()
            self.index, self.card = index, visible[index]
            if str(self.card) in os.environ.get("PRETEND_FULL", "").split(","):
                raise RuntimeError("CUDA error: out of memory")
            os.environ["CARD"] = str(self.card)

        @contextmanager
        def watch_memory(self):
            with super().watch_memory() as watch:
                yield watch
            watch.reserved_bytes = (watch.peak_bytes // 2**21 + 1) * 2**21  # The allocator takes segments of 2 MiB.

    def properties(index):
        return SimpleNamespace(name=names[visible[index]], uuid=f"card-{visible[index]}", total_memory=2**33, major=9)

    # Only the calls that make no context.
    api = SimpleNamespace(
        is_available=lambda: True, init=lambda: None, device_count=visible.__len__, get_device_properties=properties
    )
    cuda.Cuda = Pretend
    Pretend.find = partial(cuda.find_gpus, api)
