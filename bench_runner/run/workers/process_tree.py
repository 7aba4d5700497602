"""Makes sure that no process outlives the one that started it."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def adopt_orphans() -> None:
    """Makes a descendant whose parent dies this process's child, even if it left the session."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def kill_group(pid: int) -> None:
    """Kills a process, and the process group that it leads, if any."""
    for kill in (os.killpg, os.kill):
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def signal_groups(pids: Iterable[int | None], number: signal.Signals) -> None:
    """Sends a signal to each worker's process group, which holds all that it has started. Never to this process."""
    for pid in pids:
        if pid and pid != os.getpid():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, number)


def _may_have_children() -> bool:
    """False if this process surely has no child. That is quick, while a list reads every process of the machine."""
    try:
        if sys.platform == "linux":
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def kill_children(spared: set[int]) -> None:
    """Kills and reaps this process's other children, and then the orphans that this leaves."""
    while _may_have_children():
        strays = [child.pid for child in psutil.Process().children() if child.pid not in spared]
        if not strays:
            return
        for pid in strays:
            kill_group(pid)
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def kill_at_once(is_spared: Callable[[psutil.Process], bool]) -> set[psutil.Process]:
    """Kills this process's descendants, and returns them. All are frozen first, so that none sees another die."""
    frozen: set[psutil.Process] = set()
    while True:
        descendants = psutil.Process().children(recursive=True)  # parents first
        running = [process for process in descendants if process not in frozen and not is_spared(process)]
        if not running:
            break
        for process in running:
            with suppress(psutil.Error):
                process.suspend()
        frozen.update(running)
    # When a parent dies, the kernel wakes the frozen process groups that this orphans. So children go first.
    for process in reversed(descendants):
        if process in frozen:
            with suppress(psutil.Error):
                process.kill()
    return frozen
