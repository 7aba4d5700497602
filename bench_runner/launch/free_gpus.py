"""Chooses among this machine's GPUs for experiments that take any."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from bench_runner.experiment.tree import Tree
from bench_runner.launch.device_lock import DeviceLock
from bench_runner.launch.devices import Devices
from bench_runner.measure.nvml import Card

ANY_GPU = ("auto", "cuda")


def free_gpus(devices: Devices, note: Callable[[str], None], least: int = 1) -> list[int]:
    """Those of the first one's kind that no other program uses. If they are too few, the emptiest others too.

    Half a sweep on each of two kinds of GPU would answer for neither.
    """
    gpus, alike = devices.gpus, []
    for index, gpu in enumerate(gpus):
        if gpu["device_name"] == gpus[0]["device_name"]:
            alike.append(index)
        else:
            note(f"cuda:{index} ({gpu['device_name']}) is of another kind, and stays idle. {_to_use(index)}")
    busy = {index: cause for index in alike if (cause := _why_busy(gpus[index]))}
    chosen = sorted(set(alike) - set(busy), key=lambda index: (not DeviceLock(gpus[index]).is_free(), index))
    for index in sorted(busy, key=lambda index: -(Card(gpus[index]["device_uuid"]).free_bytes() or 0)):
        if len(chosen) < least:
            chosen.append(index)
            note(f"cuda:{index} is busy, but too few others are free, so it is used: {busy[index]}.")
        else:
            note(f"cuda:{index} is busy, and is left out: {busy[index]}. {_to_use(index)}")
    return chosen


def _to_use(index: int) -> str:
    return f"To use it, add device=cuda:{index}."


def _why_busy(gpu: dict[str, Any]) -> str | None:
    """Another measurement does not count, since that takes turns."""
    lock = DeviceLock(gpu)
    cause = Card(gpu["device_uuid"]).why_busy() if lock.is_free() else None
    return cause if lock.is_free() else None


def gpus_in_place_of_first(devices: Devices, configs: Sequence[Tree], note: Callable[[str], None]) -> list[int]:
    """For experiments that run one at a time from cuda:0 on: the GPUs to show them, or none to leave that as it is."""
    on_gpu = [config for config in configs if config["device"] != "cpu"]
    if not on_gpu or any(config["device"] not in ANY_GPU for config in on_gpu) or devices.is_granted:
        return []
    ranks = max(config["world_size"] for config in on_gpu)
    if devices.gpu_count <= ranks or not any(map(_why_busy, devices.gpus[:ranks])):
        return []
    chosen = free_gpus(devices, note, ranks)[:ranks]
    return chosen if len(chosen) == ranks else []


@contextmanager
def seeing_only(devices: Devices, indices: Sequence[int]) -> Iterator[Devices]:
    """A model that says cuda:0 must find its own GPU there. With no indices, nothing changes."""
    if not indices:
        yield devices
        return
    with devices.pool.seeing_only(indices) as pool:
        yield Devices(pool)


@contextmanager
def avoiding_busy_gpus(devices: Devices, configs: Sequence[Tree], note: Callable[[str], None]) -> Iterator[Devices]:
    with seeing_only(devices, gpus_in_place_of_first(devices, configs, note)) as chosen:
        yield chosen
