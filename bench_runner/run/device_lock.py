"""Keeps two measurements off one device, also those of two commands or two users.

The locks are this machine's own, and the kernel lifts one when its holder dies.
"""

import fcntl
import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from bench_runner.core.columns import Figures
from bench_runner.core.errors import BenchError
from bench_runner.devices.spec import kind_of

FOLDER = Path("/tmp")  # not TMPDIR, which differs between shells
_RETRY_S = 0.2


class DeviceLock:
    """The lock on one GPU, or on the cores that this process may use."""

    def __init__(self, described: Figures) -> None:
        """`described` holds the device's columns."""
        if not kind_of(described["device"]).is_accelerator:
            # One for each core, so that two commands wait for each other just if they have a core in common.
            # All take them in one order, so that two never hold what the other waits for.
            cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [0]
            self._device = "the CPU"
            names = [f"core-{core}" for core in cores]
        else:
            uuid = described.get("device_uuid") or described["device"]
            self._device = f"GPU {uuid}"
            names = [hashlib.sha256(uuid.encode()).hexdigest()[:16]]
        self._paths = [FOLDER / f"bench-runner-{name}.lock" for name in names]

    @contextmanager
    def held(self, note: Callable[[str], None], stop: threading.Event | None = None) -> Iterator[None]:
        """Waits for the lock and holds it. Raises KeyboardInterrupt if `stop` is set while it waits."""
        stop = stop or threading.Event()
        has_waited = False

        def take(descriptor: int) -> None:
            nonlocal has_waited
            while not _try_lock(descriptor):
                if not has_waited:
                    has_waited = True
                    note(f"Waiting for {self._device}, which another measurement is using.")
                if stop.wait(_RETRY_S):
                    raise KeyboardInterrupt

        with ExitStack() as locks:
            for path in self._paths:
                # Who waits holds the gate, so that the holder cannot release the lock and take it straight back.
                with _opened(path.with_suffix(".gate")) as gate:
                    take(gate)
                    take(locks.enter_context(_opened(path)))
            yield

    def is_free(self) -> bool:
        return all(map(_is_free, self._paths))


def _is_free(path: Path) -> bool:
    with _opened(path.with_suffix(".gate")) as gate, _opened(path) as lock:
        return _try_lock(gate) and _try_lock(lock)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    """Opens a lock file for reading only, which is enough to lock another user's file."""
    try:
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            path.chmod(0o444)
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        raise BenchError(f"Cannot open {path}, which keeps measurements apart: {error.strerror}.") from None
    try:
        yield descriptor
    finally:
        os.close(descriptor)
