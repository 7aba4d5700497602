"""Starts the fork server before planning, since importing torch is what a short sweep waits for longest."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from bench_runner.launch.workers import WorkerPool

_waiting: list[WorkerPool] = []


@contextmanager
def head_start() -> Iterator[None]:
    _waiting.append(WorkerPool(preloads=None))
    try:
        yield
    finally:
        while _waiting:
            _waiting.pop().close()


def take_pool(preloads: Iterable[str]) -> WorkerPool | None:
    """The one that has had a head start, if any. It is then the caller's to close."""
    if not _waiting:
        return None
    _waiting[-1].preload(preloads)
    return _waiting.pop()
