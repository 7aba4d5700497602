"""Keeps a model that prints without end from filling the disk."""

import os
from contextlib import suppress

from bench_runner.core.limits import MAX_LOG_BYTES

_KEPT_BYTES = MAX_LOG_BYTES // 8  # at each end
_MARK = f"\n[bench-runner] The log passed {MAX_LOG_BYTES // 2**20} MiB, so its middle is cut out here.\n".encode()


def keep_within_limit(log: int) -> None:
    """Cuts the middle out of a log that is too long. Its start has the first warnings, and its end the traceback.

    Its writers append, so they go on after the cut.
    """
    with suppress(OSError):
        size = os.fstat(log).st_size
        if size > MAX_LOG_BYTES:
            end = os.pread(log, _KEPT_BYTES, size - _KEPT_BYTES)
            os.ftruncate(log, _KEPT_BYTES)
            os.write(log, _MARK + end)
