"""How long this process's threads were ready to run while the kernel gave their core to something else."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from bench_runner.protocol import TimedBlock

_ACTIVE = 0.1  # of a stretch, for which a thread must have wanted a core to count as one of its threads
_Reading = dict[int, tuple[float, float]]  # by thread: the seconds on a core, and those waiting for one


@contextmanager
def _reader() -> Iterator[Callable[[], _Reading]]:
    """It knows of no thread where the system is not Linux."""
    with ExitStack() as stack:
        files = {}
        for path in Path("/proc/self/task").glob("*"):
            with suppress(OSError):
                files[int(path.name)] = stack.enter_context((path / "schedstat").open("rb", buffering=0)).fileno()

        def read() -> _Reading:
            found = {}
            for thread, file in files.items():
                with suppress(OSError):  # It has ended.
                    ran, waited, _ = os.pread(file, 128, 0).split()
                    found[thread] = int(ran) / 1e9, int(waited) / 1e9
            return found

        yield read


def take_stretches(
    take: Callable[[int], list[float]], counts: Sequence[int], cores: int, is_asynchronous: bool
) -> list[TimedBlock]:
    """Takes each count of steps, between two readings."""
    stretches, own = [], threading.get_native_id()
    with _reader() as read:
        start, before = time.monotonic(), read()
        for count in counts:
            seconds = take(count)
            after, end = read(), time.monotonic()
            waits = {thread: waited - before[thread][1] for thread, (_, waited) in after.items()}
            active = sum(sum(after[thread]) - sum(before[thread]) > _ACTIVE * (end - start) for thread in after)
            # A wait has lengthened the steps by just so much only if it fell into them, and no GPU worked meanwhile.
            is_known = not is_asynchronous and 0 <= end - start - sum(seconds) < waits.get(own, 0) / 4
            lost_s = waits.pop(own) if is_known else 0.0
            doubt_s = max(waits.values(), default=0.0)
            stretches.append(TimedBlock(seconds=seconds, lost_s=lost_s, doubt_s=doubt_s, crowds_itself=active > cores))
            start, before = end, after
    return stretches
