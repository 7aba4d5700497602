"""Finds the device that `device=` means on this machine."""

import os
from functools import cached_property
from typing import Any

from bench_runner.errors import UsageError
from bench_runner.launch.workers import WorkerFailed, WorkerPool


class Devices:
    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._described: dict[str, dict[str, Any]] = {}

    @cached_property
    def _gpus(self) -> dict[str, Any]:
        try:
            return dict(self._pool.ask("gpus"))
        except WorkerFailed as failure:
            raise UsageError(f"Cannot look for GPUs: {failure} To do without, add device=cpu.") from None

    def resolve(self, wanted: str) -> str:
        """`cpu` or `cuda:N`. A GPU that was asked for is never replaced by the CPU."""
        if wanted == "cpu" or (wanted == "auto" and not self._gpus["count"]):
            return "cpu"
        index, count = int(wanted.partition(":")[2] or 0), self._gpus["count"]
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        mask = "" if visible is None else f" (CUDA_VISIBLE_DEVICES={visible})"
        if not count:
            raise UsageError(f"device={wanted} needs a GPU, but {self._gpus['reason']}{mask}. Use device=cpu.")
        if index >= count:
            names = ", ".join(f"cuda:{number}" for number in range(count))
            raise UsageError(f"device={wanted} does not exist{mask}. Choose from: {names}.")
        return f"cuda:{index}"

    def describe(self, device: str) -> dict[str, Any]:
        if device not in self._described:
            try:
                self._described[device] = self._pool.ask("describe", device=device)
            except WorkerFailed as failure:
                raise UsageError(f"Cannot use {device}: {failure}") from None
        return self._described[device]
