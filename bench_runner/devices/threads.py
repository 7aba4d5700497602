"""PyTorch's CPU threads."""

import os
import time

import torch

_LOOK_S = 0.005  # longer than the scheduler's tick, at which another thread's CPU time is counted


def usable_cores() -> int:
    """Not every cluster confines a job to the cores that it was given."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores)))


def wait_until_idle() -> None:
    """OpenMP's threads spin for a while after their work, on the cores that another worker is about to use."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(_LOOK_S)
        if time.process_time() - before < _LOOK_S / 5:
            return


def set_threads(threads: int | None, sharers: int = 1) -> int:
    """None keeps PyTorch's choice, unless that is more than the cores that this process has to itself."""
    wanted = threads or min(torch.get_num_threads(), max(1, usable_cores() // sharers))
    if wanted != torch.get_num_threads():
        torch.set_num_threads(wanted)
    return wanted
