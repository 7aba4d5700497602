"""How many threads a runtime gets where torch is not there to choose. This module imports no torch."""

import os
from pathlib import Path


def usable_cores() -> int:
    """Returns the physical cores that this process may run on. ONNX Runtime itself would count the whole machine's."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cpus = os.sched_getaffinity(0)
    try:
        return len({Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings").read_text() for cpu in cpus})
    except OSError:
        return len(cpus)
