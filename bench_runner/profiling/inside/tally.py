"""Sums of time, whose size does not grow with the number of steps."""

from collections import defaultdict, deque
from typing import Protocol

from bench_runner.profiling.inside.sites import Site
from bench_runner.profiling.inside.stacks import Stack

_MOST_STACKS = 5000
_MOST_UNREAD_STRETCHES = 8192  # Further ones keep the host's time.


class DeviceEvent(Protocol):
    """A mark in a device's queue, such as `torch.cuda.Event`."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...

    def elapsed_time(self, end_event: "DeviceEvent") -> float:
        """Returns milliseconds."""


# A span or a gap: its site, its start and duration on the host, and the events at its edges. A class would cost more.
Stretch = tuple[Site, float, float, DeviceEvent | None, DeviceEvent | None]


class Tally:
    """The time of some spans and gaps by site, and of their samples by stack."""

    def __init__(self) -> None:
        self.host_s: defaultdict[Site, float] = defaultdict(float)
        self.samples: defaultdict[tuple[Site, Stack], float] = defaultdict(float)
        self.total_s = 0.0  # on the host
        self._beyond_host_s: defaultdict[Site, float] = defaultdict(float)
        self._unread: deque[tuple[Site, float, DeviceEvent, DeviceEvent]] = deque(maxlen=_MOST_UNREAD_STRETCHES)

    def add_stretches(self, stretches: list[Stretch]) -> None:
        for site, _, duration_s, start, end in stretches:
            self.host_s[site] += duration_s
            self.total_s += duration_s
            if start is not None and end is not None:
                self._unread.append((site, duration_s, start, end))

    def add_sample(self, site: Site, stack: Stack, seconds: float) -> None:
        if len(self.samples) >= _MOST_STACKS and (site, stack) not in self.samples:
            stack = stack._replace(frames=stack.frames[:1], callee=None)
        self.samples[site, stack] += seconds

    def add(self, other: "Tally") -> None:
        """Adds a tally whose events have not been read."""
        for site, seconds in other.host_s.items():
            self.host_s[site] += seconds
        for (site, stack), seconds in other.samples.items():
            self.add_sample(site, stack, seconds)
        self.total_s += other.total_s
        self._unread.extend(other._unread)

    def time_s(self, site: Site) -> float:
        """Returns a site's time by the device's clock, as far as its events have been read."""
        return max(0.0, self.host_s[site] + self._beyond_host_s[site])

    def read_events(self, wait: bool = False) -> None:
        """Reads the times of the stretches that the device has got through."""
        while self._unread:
            site, host_s, start, end = self._unread[0]
            if wait:
                end.synchronize()
            elif not end.query():
                return
            self._unread.popleft()
            self._beyond_host_s[site] += start.elapsed_time(end) / 1000 - host_s
