"""Fetches batches and copies them to the device in a thread, while the last one is being used."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from bench_runner.data.batches import Batch
from bench_runner.devices.device import Device
from bench_runner.portable.arguments import tensors_within

DEPTH = 2  # one batch that is ready, and one in the thread's hands
Place = Callable[[Any], Any]  # takes a batch's content, and returns it with its tensors on the device


def prefetched(batches: Iterator[Batch], place: Place, device: Device) -> Iterator[Batch]:
    """The same batches, on the device, with the seconds of `prefetch_load` and `prefetch_copy` added."""
    ready: queue.Queue[Batch | BaseException | None] = queue.Queue(DEPTH - 1)
    stop = threading.Event()

    def work(batch: Batch | None, load_s: float) -> None:
        try:
            with device.side_stream() as wait_for_copies:
                while batch is not None and not stop.is_set():
                    start = time.perf_counter()
                    tensors = place(batch.content)
                    wait_for_copies()
                    seconds = {"prefetch_load": load_s, "prefetch_copy": time.perf_counter() - start}
                    ready.put(batch._replace(content=tensors, seconds=batch.seconds | seconds))
                    start = time.perf_counter()
                    batch = None if stop.is_set() else next(batches, None)
                    load_s = time.perf_counter() - start
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    # The first batch is fetched here, since only from the main thread does a DataLoader notice a worker's death.
    began = time.perf_counter()
    thread = threading.Thread(target=work, args=(next(batches, None), time.perf_counter() - began), daemon=True)
    thread.start()
    try:
        while (batch := ready.get()) is not None:
            if isinstance(batch, BaseException):
                raise batch
            device.adopt(tensors_within(batch.content))
            yield batch
    except GeneratorExit:
        stop.set()
        while thread.is_alive():
            with suppress(queue.Empty):
                ready.get(timeout=0.01)
        raise
