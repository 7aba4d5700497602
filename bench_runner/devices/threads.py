"""PyTorch's CPU threads."""

import os
import time

import torch

_POLL_S = 0.005  # longer than the scheduler's tick, at which another thread's CPU time is counted
_MOST_POLLS = 100


def usable_cores() -> int:
    """Returns the number of cores that this process may use."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    # Not every cluster confines a job to the cores that it was given.
    return min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores)))


def wait_until_idle() -> None:
    """Waits until this process uses no CPU time.

    OpenMP's threads spin for a while after their work, on the cores that another worker is about to use.
    """
    for _ in range(_MOST_POLLS):
        before = time.process_time()
        time.sleep(_POLL_S)
        if time.process_time() - before < _POLL_S / 5:
            return


def set_threads(threads: int | None, sharers: int = 1) -> int:
    """Sets PyTorch's threads, and returns their number.

    None keeps PyTorch's choice, unless that is more than this process's part of the cores that `sharers` share.
    """
    wanted = threads or min(torch.get_num_threads(), max(1, usable_cores() // sharers))
    if wanted != torch.get_num_threads():
        torch.set_num_threads(wanted)
    return wanted
