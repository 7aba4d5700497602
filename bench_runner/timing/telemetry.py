"""Reads the card and the CPU while a worker measures. It runs in the supervisor, away from the worker's GIL."""

import statistics
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import psutil

from bench_runner.core.columns import Figures
from bench_runner.devices.nvml import Card
from bench_runner.run.workers.core_sharing import CoreSharing

PERIOD_S = 0.25
_LEAST_CPU_S = 0.1  # The kernel counts CPU time in hundredths of a second.
_SENSOR_S = 0.1  # The card's energy counter and its power reading move only every 20 to 100 ms.
_LEAST_ENERGY_S = 10 * _SENSOR_S
_THROTTLES = {0x08: "a hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "a power brake"}
_POWER_CAP = 0x04


class Telemetry:
    def __init__(self, uuid: str | None) -> None:
        self._card = Card(uuid) if uuid else None
        self.series: dict[str, list[list[float]]] = {}  # for each metric, pairs of seconds since the start and value
        self._start = self._read_at = time.monotonic()
        self._refused: set[str] = set()
        self._events: list[int] = []
        self._strangers: list[bool] = []
        self._joules = self._energy_s = 0.0
        self._watts: list[float] = []
        self._cores = CoreSharing()

    @contextmanager
    def measuring(self, pids: Collection[int | None]) -> Iterator[None]:
        """Around the timed steps of one process. A window shorter than the period gets one reading, at its end."""
        energy = self._card.energy_j() if self._card else None
        stop, began = threading.Event(), time.monotonic()
        self._cpu, self._cpu_at = psutil.cpu_times(), began

        def watch() -> None:
            self._cores.begin(pids)  # Here, since a pause before the steps would let a loader's queue fill.
            while not stop.wait(PERIOD_S):
                self._read(pids, began)

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
        seconds = time.monotonic() - began
        if self._card and energy is not None and seconds >= _LEAST_ENERGY_S and (now := self._card.energy_j()):
            self._joules, self._energy_s = self._joules + now - energy, self._energy_s + seconds
        if self._read_at < began:
            self._read(pids, began)
        self._cores.end(pids)

    def _read(self, pids: Collection[int | None], began: float) -> None:
        now = self._read_at = time.monotonic()
        values = self._cpu_shares(now)
        if self._card:
            watts, readings = self._card.instant_power_w(), self._card.readings()
            if watts is not None:
                readings["gpu_power_w"] = watts
                if now - began >= _SENSOR_S:  # or it may be from before the steps
                    self._watts.append(watts)
            self._refused |= {name for name, value in readings.items() if value is None}
            values |= {name: value for name, value in readings.items() if value is not None}
            if (events := self._card.clock_events()) is not None:
                self._events.append(events)
            # In a container NVML knows our process by another id, so one stranger may be ourselves.
            if listed := self._card.process_ids():
                self._strangers.append(len(listed - set(pids)) > (0 if listed & set(pids) else 1))
        for name, value in values.items():
            self.series.setdefault(name, []).append([round(now - self._start, 3), value])

    def _cpu_shares(self, now: float) -> dict[str, float]:
        if now - self._cpu_at < _LEAST_CPU_S:
            return {}
        before, self._cpu, self._cpu_at = self._cpu, psutil.cpu_times(), now
        spent = {name: getattr(self._cpu, name) - getattr(before, name) for name in before._fields}
        if (total := sum(seconds for name, seconds in spent.items() if not name.startswith("guest"))) <= 0:
            return {}
        shares = {"cpu_load_percent": 100 * (1 - (spent["idle"] + spent.get("iowait", 0)) / total)}
        return shares | ({"io_wait_percent": 100 * max(0, spent["iowait"]) / total} if "iowait" in spent else {})

    def columns(self, items_a_second: float) -> Figures:
        """`items_a_second` is that of this card."""
        summary = {name: _summarise([value for _, value in pairs]) for name, pairs in self.series.items()}
        values: dict[str, Any] = {name: own["mean"] for name, own in summary.items()} | {"telemetry": summary or None}
        watts = self._joules / self._energy_s if self._joules else statistics.fmean(self._watts or [0])
        return values | {
            "energy_per_item_j": watts / items_a_second if watts else None,
            "throttled": bool(self._throttles()) if self._events else None,
            "power_capped": any(events & _POWER_CAP for events in self._events) if self._events else None,
            "gpu_shared": any(self._strangers) if self._strangers else None,
            "cpu_shared": self._cores.is_shared,
        }

    def _throttles(self) -> list[str]:
        return sorted({cause for bit, cause in _THROTTLES.items() if any(events & bit for events in self._events)})

    def warnings(self) -> Iterator[str]:
        if causes := self._throttles():
            yield f"The GPU was throttled by {' and '.join(causes)}, so it may be faster at another time."
        if any(self._strangers):
            yield "Another process was using the GPU, so the times may be too long. The memory figures leave it out."
        if self._cores.is_shared:
            yield "The CPU was shared: another program kept the measured cores busy, so the times may be too long."
        if self._card:
            unknown = [*sorted(self._refused - set(self.series))]
            unknown += [
                name for name, seen in (("throttled", self._events), ("gpu_shared", self._strangers)) if not seen
            ]
            if unknown:
                yield f"NVML does not tell these here, so they are null: {', '.join(unknown)}."


def _summarise(values: list[float]) -> dict[str, float | None]:
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return {
        "mean": statistics.fmean(values),
        "std": deviation,
        "min": min(values),
        "max": max(values),
        "count": len(values),
    }
