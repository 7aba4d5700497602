"""Reads the card and the CPU while a worker measures. It runs in the supervisor, away from the worker's GIL."""

import statistics
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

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
    """Collects readings over the timed steps of all of a measurement's processes."""

    def __init__(self, uuid: str | None) -> None:
        """`uuid` is the card's, or None on the CPU."""
        self.series: dict[str, list[list[float]]] = {}  # for each metric, pairs of seconds since the start and value
        self._card = Card(uuid) if uuid else None
        self._cores = CoreSharing()
        self._start = time.monotonic()
        self._read_at = self._start
        self._refused: set[str] = set()  # the metrics that NVML did not give at some reading
        self._clock_events: list[int] = []  # at each reading, NVML's bits for why the clock is held back
        self._was_shared: list[bool] = []  # at each reading, whether another process used the card
        self._watts: list[float] = []
        self._joules = 0.0  # from the card's energy counter
        self._energy_s = 0.0  # the time over which it counted those

    @contextmanager
    def measuring(self, pids: Collection[int | None]) -> Iterator[None]:
        """Reads during the timed steps of one process. A window shorter than the period gets one reading at its end."""
        energy_before = self._card.energy_j() if self._card else None
        stop = threading.Event()
        began = time.monotonic()
        self._cpu_times = psutil.cpu_times()
        self._cpu_read_at = began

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
        if self._card and energy_before is not None and seconds >= _LEAST_ENERGY_S:
            energy_after = self._card.energy_j()
            if energy_after:
                self._joules += energy_after - energy_before
                self._energy_s += seconds
        if self._read_at < began:
            self._read(pids, began)
        self._cores.end(pids)

    def columns(self, items_a_second: float) -> Figures:
        """Returns each metric's mean, and what follows from the readings. `items_a_second` is that of this card."""
        summary = {name: _summarise([value for _, value in pairs]) for name, pairs in self.series.items()}
        columns: Figures = {name: figures["mean"] for name, figures in summary.items()}
        watts = self._mean_watts()
        columns |= {
            "telemetry": summary or None,
            "energy_per_item_j": watts / items_a_second if watts else None,
            "throttled": None,
            "power_capped": None,
            "gpu_shared": any(self._was_shared) if self._was_shared else None,
            "cpu_shared": self._cores.is_shared,
        }
        if self._clock_events:
            columns["throttled"] = bool(self._throttles())
            columns["power_capped"] = self._has_seen(_POWER_CAP)
        return columns

    def warnings(self) -> Iterator[str]:
        throttles = self._throttles()
        if throttles:
            yield f"The GPU was throttled by {' and '.join(throttles)}, so it may be faster at another time."
        if any(self._was_shared):
            yield "Another process was using the GPU, so the times may be too long. The memory figures leave it out."
        if self._cores.is_shared:
            yield "The CPU was shared: another program kept the measured cores busy, so the times may be too long."
        if self._card:
            unknown = sorted(self._refused - set(self.series))
            if not self._clock_events:
                unknown.append("throttled")
            if not self._was_shared:
                unknown.append("gpu_shared")
            if unknown:
                yield f"NVML does not tell these here, so they are null: {', '.join(unknown)}."

    def _read(self, pids: Collection[int | None], began: float) -> None:
        now = time.monotonic()
        self._read_at = now
        values = self._read_cpu(now)
        if self._card:
            values |= self._read_card(self._card, set(pids), measuring_s=now - began)
        for name, value in values.items():
            self.series.setdefault(name, []).append([round(now - self._start, 3), value])

    def _read_card(self, card: Card, workers: set[int | None], measuring_s: float) -> dict[str, float]:
        """Returns the card's metrics, and notes its power, its clock events and its other users."""
        watts = card.instant_power_w()
        readings = card.readings()
        if watts is not None:
            readings["gpu_power_w"] = watts
            if measuring_s >= _SENSOR_S:  # or it may be from before the steps
                self._watts.append(watts)
        self._refused |= {name for name, value in readings.items() if value is None}
        events = card.clock_events()
        if events is not None:
            self._clock_events.append(events)
        users = card.process_ids()
        if users:
            strangers = len(users - workers)
            if not users & workers:  # In a container NVML knows the worker by another id, so it is one of them.
                strangers -= 1
            self._was_shared.append(strangers > 0)
        return {name: value for name, value in readings.items() if value is not None}

    def _read_cpu(self, now: float) -> dict[str, float]:
        """Returns the CPU's load since its last reading, or nothing if that is too recent."""
        if now - self._cpu_read_at < _LEAST_CPU_S:
            return {}
        before = self._cpu_times
        self._cpu_times = psutil.cpu_times()
        self._cpu_read_at = now
        spent = {name: getattr(self._cpu_times, name) - getattr(before, name) for name in before._fields}
        total = sum(seconds for name, seconds in spent.items() if not name.startswith("guest"))  # `user` includes it.
        if total <= 0:
            return {}
        shares = {"cpu_load_percent": 100 * (1 - (spent["idle"] + spent.get("iowait", 0)) / total)}
        if "iowait" in spent:
            shares["io_wait_percent"] = 100 * max(0, spent["iowait"]) / total
        return shares

    def _mean_watts(self) -> float:
        """Returns the power by the energy counter, or else by the readings. 0 if there is neither."""
        if self._joules:
            return self._joules / self._energy_s
        return statistics.fmean(self._watts or [0])

    def _throttles(self) -> list[str]:
        return sorted({reason for bit, reason in _THROTTLES.items() if self._has_seen(bit)})

    def _has_seen(self, clock_event: int) -> bool:
        return any(events & clock_event for events in self._clock_events)


def _summarise(values: list[float]) -> dict[str, float | None]:
    return {
        "mean": statistics.fmean(values),
        "std": statistics.stdev(values) if len(values) > 1 else None,
        "min": min(values),
        "max": max(values),
        "count": len(values),
    }
