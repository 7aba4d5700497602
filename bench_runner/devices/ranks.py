"""This worker's place among the ranks that run one benchmark together."""

import os
from datetime import timedelta
from typing import Any

from torch import distributed

from bench_runner.devices.device import Device

# The supervisor enforces timeout_s and notices a dead rank, so the ranks themselves wait for ever.
_TIMEOUT = timedelta(days=7)
_stores: list[Any] = []  # A store ends with its last reference.


def _has_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def rank() -> int:
    """Returns this worker's rank."""
    if not _has_group():
        return 0
    return distributed.get_rank()


def count() -> int:
    """Returns the number of ranks."""
    if not _has_group():
        return 1
    return distributed.get_world_size()


def host(ranks: int) -> int:
    """Opens the rendezvous for ranks on several machines, and returns its port."""
    store = distributed.TCPStore(
        "localhost", port=0, world_size=ranks, is_master=True, timeout=_TIMEOUT, wait_for_workers=False
    )
    _stores.append(store)
    return store.port


def join(rank: int, ranks: int, rendezvous: str | list[str | int], device: Device) -> None:
    """Joins the process group. `rendezvous` is a file on this machine, or the host and port of the first rank."""
    if isinstance(rendezvous, str):
        _stores.append(distributed.FileStore(rendezvous, ranks))
    elif not _stores:  # The first rank has its store from `host`.
        host_name, port = rendezvous
        _stores.append(distributed.TCPStore(str(host_name), int(port), ranks, timeout=_TIMEOUT))
    index = device.torch_device.index
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK=str(index or 0))
    distributed.init_process_group(
        device.collectives,
        store=_stores[0],
        rank=rank,
        world_size=ranks,
        timeout=_TIMEOUT,
        device_id=None if index is None else device.torch_device,  # or NCCL would connect only in the first step
    )


def barrier() -> None:
    """Waits until all ranks have come this far."""
    if count() > 1:
        distributed.barrier()
