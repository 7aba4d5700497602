"""Runs a job in a forked copy of the script, which can change neither the script's state nor its files."""

import contextlib
import gc
import json
import os
import select
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from bench_runner.portable.outermost import inner_calls

Job = Callable[[], Iterator[dict[str, Any]]]

CAN_FORK = sys.platform == "linux"
_STACK_BYTES = 64 * 2**20  # A thread of the usual size would inherit the stack, and the id, of one that is gone.
_MOST_EXTRA_BYTES = 2 * 2**30


def run_forked(job: Job, limit_s: float) -> dict[str, Any]:
    """Returns all that the job yields within the limit, merged. The script waits meanwhile."""
    reader, writer = os.pipe()
    try:
        pid = _fork_quietly()
    except (OSError, RuntimeError):  # no memory, or the interpreter is shutting down
        os.close(reader)
        os.close(writer)
        return {}
    if pid == 0:
        _serve(job, writer, limit_s)
    os.close(writer)
    try:
        lines = _read(reader, limit_s).split(b"\n")[:-1]
    finally:
        os.close(reader)
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return {key: value for line in lines for key, value in json.loads(line).items()}


def _fork_quietly() -> int:
    """Python warns that forking beside threads may deadlock, which our limit would end."""
    filters = warnings.filters
    # `catch_warnings` would make the script show again each warning that it has shown.
    warnings.filters = [("ignore", None, DeprecationWarning, None, 0), *filters]
    try:
        return os.fork()
    finally:
        warnings.filters = filters


def _read(reader: int, limit_s: float) -> bytes:
    deadline_s = time.monotonic() + limit_s
    poller = select.poll()
    poller.register(reader, select.POLLIN)
    received = b""
    while poller.poll(max(0.0, deadline_s - time.monotonic()) * 1000):
        chunk = os.read(reader, 65536)
        if not chunk:
            break
        received += chunk
    return received


def _serve(job: Job, writer: int, limit_s: float) -> NoReturn:
    def report() -> None:
        with inner_calls():
            for part in job():
                os.write(writer, json.dumps(part).encode() + b"\n")

    try:
        _isolate(writer, limit_s)
        # OpenMP's pool does not survive a fork, and the forking thread would wait for it. A new thread gets its own.
        threading.stack_size(_STACK_BYTES)
        thread = threading.Thread(target=report)
        thread.start()
        thread.join()
    finally:
        os._exit(0)


def _isolate(writer: int, limit_s: float) -> None:
    import resource  # Windows has none.

    gc.freeze()  # The script's garbage may have finalizers, which remove files.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, limit_s + 1)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    extra_bytes = min(_MOST_EXTRA_BYTES, _bytes_in("/proc/meminfo", "MemAvailable") // 4)
    data_bytes = _bytes_in("/proc/self/status", "VmData") + extra_bytes
    null = os.open(os.devnull, os.O_RDWR)
    for entry in list(Path("/proc/self/fd").iterdir()):
        if int(entry.name) not in (writer, null):
            os.dup2(null, int(entry.name))
    with contextlib.suppress(ValueError):  # The script's own limit is lower.
        resource.setrlimit(resource.RLIMIT_DATA, (data_bytes, data_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))  # A hook that logs can open no file and no connection.


def _bytes_in(file: str, key: str) -> int:
    return int(Path(file).read_text().partition(f"{key}:")[2].split()[0]) * 1024
