"""With this folder on PYTHONPATH, real workers find the GPUs that PRETEND_GPUS names, and compute on the CPU."""

import os
import sys

if "fork_server" in " ".join(sys.orig_argv):
    from bench_runner.measure import cpu, cuda
    from bench_runner.worker import environment

    names = os.environ["PRETEND_GPUS"].split(",")
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = [int(number.removeprefix("GPU-card-")) for number in mask.split(",")] if mask else range(len(names))

    class Pretend(cpu.Cpu):
        def __init__(self, index):
            super().__init__()
            self.index, self.card = index, visible[index]
            os.environ["CARD"] = str(self.card)

        def describe(self):
            return {"device": f"cuda:{self.index}", "device_name": names[self.card], "device_uuid": f"card-{self.card}"}

    cuda.Cuda = Pretend
    environment.find_gpus = lambda: {"count": len(visible), "reason": None}
