"""What can be seen of a script's processes from outside."""

import codecs
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from bench_runner.scripts.boot.channel import DUMP_SIGNAL, Channel
from bench_runner.scripts.boot.stacks import Line, describe_stack, is_users

# An agent's sampling thread takes less.
_BUSY_SHARE_OF_CORE = 0.05
_BUSY_BYTES_PER_S = 1000
_DUMP_LIMIT_S = 1.0
_DUMPED_LINE = re.compile(r'^  File "(.*)", line (\d+) in ', re.MULTILINE)


class IdleClock:
    """Counts for how long processes have neither computed, read nor written."""

    def __init__(self) -> None:
        self._usage: dict[psutil.Process, tuple[float, int]] = {}
        self._looked_s = time.monotonic()
        self._busy_s = self._looked_s

    def idle_s(self, processes: Iterable[psutil.Process]) -> float:
        """Looks at them again, and returns the time since they were last busy."""
        now_s = time.monotonic()
        cpu_s = 0.0
        moved_bytes = 0
        is_reading_disk = False
        for process in processes:
            with suppress(psutil.Error):
                earlier_cpu_s, earlier_bytes = self._usage.get(process, (0.0, 0))
                self._usage[process] = _usage(process)
                cpu_s += self._usage[process][0] - earlier_cpu_s
                moved_bytes += self._usage[process][1] - earlier_bytes
                is_reading_disk |= process.status() == psutil.STATUS_DISK_SLEEP
        elapsed_s = now_s - self._looked_s
        if is_reading_disk or cpu_s > _BUSY_SHARE_OF_CORE * elapsed_s or moved_bytes > _BUSY_BYTES_PER_S * elapsed_s:
            self._busy_s = now_s
        self._looked_s = now_s
        return now_s - self._busy_s


def _usage(process: psutil.Process) -> tuple[float, int]:
    """Returns the CPU time and the bytes moved so far."""
    times = process.cpu_times()
    cpu_s = times.user + times.system + times.children_user + times.children_system
    try:
        counters = process.io_counters()
        return cpu_s, counters.read_chars + counters.write_chars
    except (AttributeError, psutil.AccessDenied):  # Only Linux has them.
        return cpu_s, 0


def has_loaded_torch(process: psutil.Process) -> bool:
    try:
        return b"/libtorch_python." in Path(f"/proc/{process.pid}/maps").read_bytes()
    except OSError:
        return False


def find_place(channel: Channel, pids: Iterable[int]) -> str:
    """Returns where the first of these Pythons is that runs the user's code, or else where any is."""
    fallback = ""
    for pid in pids:
        stack = _main_stack(channel, pid)
        if any(is_users(file) for file, _ in stack):
            return describe_stack(stack)
        fallback = fallback or describe_stack(stack)
    return fallback


def _main_stack(channel: Channel, pid: int) -> list[Line]:
    """Has `faulthandler` write the stacks of a process, of which the main thread's is the last."""
    file = Path(channel.stacks_file)
    file.write_bytes(b"")
    with suppress(OSError):
        os.kill(pid, DUMP_SIGNAL)
    deadline_s = time.monotonic() + _DUMP_LIMIT_S
    dump = ""
    while time.monotonic() < deadline_s:
        time.sleep(0.05)
        earlier = dump
        dump = file.read_text(errors="replace")
        if dump and dump == earlier:
            break
    lines = _DUMPED_LINE.findall(dump.strip().rpartition("\n\n")[2])
    return [(codecs.decode(name, "unicode_escape", "replace"), int(number)) for name, number in lines]
