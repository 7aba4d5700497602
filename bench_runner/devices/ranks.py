"""This worker's place among the ranks that run one benchmark together."""

import os
from datetime import timedelta
from typing import Any

from torch import distributed

from bench_runner.devices.device import Device

# The supervisor enforces timeout_s and notices a dead rank, so the ranks themselves wait for ever.
_PATIENCE = timedelta(days=7)
_stores: list[Any] = []


def own() -> int:
    return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0


def count() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def host(ranks: int) -> int:
    """Opens the meeting place for ranks on several machines, and returns its port."""
    store = distributed.TCPStore("localhost", 0, ranks, is_master=True, timeout=_PATIENCE, wait_for_workers=False)
    _stores.append(store)
    return store.port


def join(rank: int, ranks: int, meeting: str | list[str | int], where: Device) -> None:
    """`meeting` is a file on this machine, or the host and port of the first rank."""
    if isinstance(meeting, str):
        _stores.append(distributed.FileStore(meeting, ranks))
    elif not _stores:
        _stores.append(distributed.TCPStore(str(meeting[0]), int(meeting[1]), ranks, timeout=_PATIENCE))
    device = where.torch_device
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK=str(device.index or 0))
    distributed.init_process_group(
        where.collectives,
        store=_stores[0],
        rank=rank,
        world_size=ranks,
        timeout=_PATIENCE,
        device_id=None if device.index is None else device,  # or NCCL would connect only in the first step
    )


def line_up() -> None:
    if count() > 1:
        distributed.barrier()
