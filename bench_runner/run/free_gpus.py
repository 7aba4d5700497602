"""Chooses among this machine's GPUs for experiments that take any."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from bench_runner.config.config import Config
from bench_runner.core.columns import Figures
from bench_runner.devices.nvml import Card
from bench_runner.devices.spec import ACCELERATORS, CPU
from bench_runner.run.device_lock import DeviceLock
from bench_runner.run.machine import Devices

ANY_GPU = ("auto", *(kind.name for kind in ACCELERATORS))


def free_gpus(devices: Devices, note: Callable[[str], None], least: int = 1) -> list[int]:
    """The indices of the GPUs that no other program uses. If they are fewer than `least`, the emptiest others too.

    Only the first GPU's kind counts, since half a sweep on each of two kinds would answer for neither.
    """
    gpus = devices.gpus
    alike = []
    for index, gpu in enumerate(gpus):
        if gpu["device_name"] == gpus[0]["device_name"]:
            alike.append(index)
        else:
            note(f"{gpu['device']} ({gpu['device_name']}) is of another kind, and stays idle. {_how_to_use(gpu)}")
    causes = {index: _why_busy(gpus[index]) for index in alike}
    busy = {index: cause for index, cause in causes.items() if cause}
    chosen = sorted(set(alike) - set(busy), key=lambda index: (not DeviceLock(gpus[index]).is_free(), index))
    for index in sorted(busy, key=lambda index: -(Card(gpus[index]["device_uuid"]).free_bytes() or 0)):
        if len(chosen) < least:
            chosen.append(index)
            note(f"{gpus[index]['device']} is busy, but too few others are free, so it is used: {busy[index]}.")
        else:
            note(f"{gpus[index]['device']} is busy, and is left out: {busy[index]}. {_how_to_use(gpus[index])}")
    return chosen


def _how_to_use(gpu: Figures) -> str:
    return f"To use it, add device={gpu['device']}."


def _why_busy(gpu: Figures) -> str | None:
    """What keeps a GPU busy, or None. Another measurement does not count, since that waits for its turn."""
    lock = DeviceLock(gpu)
    if not lock.is_free():
        return None
    cause = Card(gpu["device_uuid"]).why_busy()
    # A measurement may have started meanwhile.
    return cause if lock.is_free() else None


def gpus_in_place_of_first(devices: Devices, configs: Sequence[Config], note: Callable[[str], None]) -> list[int]:
    """The GPUs to show experiments that run one at a time from cuda:0 on. Empty if the first ones will do."""
    on_gpu = [config for config in configs if config.device != CPU.name]
    if not on_gpu or any(config.device not in ANY_GPU for config in on_gpu) or devices.is_granted:
        return []
    ranks = max(config.world_size for config in on_gpu)
    if devices.gpu_count <= ranks or not any(map(_why_busy, devices.gpus[:ranks])):
        return []
    chosen = free_gpus(devices, note, ranks)[:ranks]
    return chosen if len(chosen) == ranks else []


@contextmanager
def seeing_only(devices: Devices, indices: Sequence[int]) -> Iterator[Devices]:
    """Yields devices that consist of these GPUs, since a model that says cuda:0 must find its GPU there.

    With no indices, nothing changes.
    """
    if not indices:
        yield devices
        return
    assert devices.gpu_kind is not None
    with devices.pool.seeing_only(devices.gpu_kind, indices) as pool:
        yield Devices(pool)


@contextmanager
def avoiding_busy_gpus(devices: Devices, configs: Sequence[Config], note: Callable[[str], None]) -> Iterator[Devices]:
    """Yields devices whose first GPUs are free ones, if the configs take any GPU."""
    with seeing_only(devices, gpus_in_place_of_first(devices, configs, note)) as chosen:
        yield chosen
