"""How long this process's threads were ready to run while the kernel gave their core to something else."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from bench_runner.protocol import TimedBlock

_ACTIVE_SHARE = 0.1  # of a block's time, for which a thread must have wanted a core to count as at work
_Reading = dict[int, tuple[float, float]]  # by thread: the seconds on a core, and those waiting for one


@contextmanager
def _reader() -> Iterator[Callable[[], _Reading]]:
    """Yields a function that reads each thread's times. It knows of no thread where the system is not Linux."""
    with ExitStack() as stack:
        descriptors = {}
        for path in Path("/proc/self/task").glob("*"):
            with suppress(OSError):
                file = stack.enter_context((path / "schedstat").open("rb", buffering=0))
                descriptors[int(path.name)] = file.fileno()

        def read() -> _Reading:
            reading = {}
            for thread, descriptor in descriptors.items():
                with suppress(OSError):  # The thread has ended.
                    ran_ns, waited_ns, _ = os.pread(descriptor, 128, 0).split()
                    reading[thread] = (int(ran_ns) / 1e9, int(waited_ns) / 1e9)
            return reading

        yield read


def take_timed_blocks(
    take: Callable[[int], list[float]], counts: Sequence[int], cores: int, is_asynchronous: bool
) -> list[TimedBlock]:
    """Times a block of each count of steps, and returns each with the time that its threads waited for a core."""
    blocks = []
    this_thread = threading.get_native_id()
    with _reader() as read:
        start = time.monotonic()
        before = read()
        for count in counts:
            seconds = take(count)
            after = read()
            end = time.monotonic()

            waits_s = {thread: waited_s - before[thread][1] for thread, (_, waited_s) in after.items()}
            # A wait has lengthened the steps by just so much only if it fell into them, and no GPU worked meanwhile.
            between_steps_s = end - start - sum(seconds)
            lost_s = 0.0
            if not is_asynchronous and 0 <= between_steps_s < waits_s.get(this_thread, 0) / 4:
                lost_s = waits_s.pop(this_thread)
            blocks.append(
                TimedBlock(
                    seconds=seconds,
                    lost_s=lost_s,
                    doubt_s=max(waits_s.values(), default=0.0),
                    crowds_itself=_count_active_threads(before, after, end - start) > cores,
                )
            )
            start = end
            before = after
    return blocks


def _count_active_threads(before: _Reading, after: _Reading, elapsed_s: float) -> int:
    """Returns how many threads ran, or waited to run, for a good part of the time between two readings."""
    return sum(sum(after[thread]) - sum(before[thread]) > _ACTIVE_SHARE * elapsed_s for thread in after)
