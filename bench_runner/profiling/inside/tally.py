"""Sums of time, whose size does not grow with the number of steps."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from bench_runner.profiling.inside.sites import Site
from bench_runner.profiling.inside.stacks import Stack

MOST_STACKS = 5000
MOST_UNREAD_STRETCHES = 4096  # Further ones keep the host's time.


class DeviceEvent(Protocol):
    """A mark in a device's queue, such as `torch.cuda.Event`."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...

    def elapsed_time(self, end_event: "DeviceEvent") -> float:
        """Returns milliseconds."""


class Stretch(NamedTuple):
    """A span or a gap whose time on the device is not yet known."""

    site: Site
    start: DeviceEvent
    end: DeviceEvent
    host_s: float


@dataclass(slots=True)
class SiteTime:
    time_s: float = 0.0  # by the device's clock, where there is one
    host_s: float = 0.0


class Tally:
    """The time of some spans and gaps by site, and of their samples by stack."""

    __slots__ = ("samples", "times", "unread")

    def __init__(self) -> None:
        self.times: dict[Site, SiteTime] = {}
        self.samples: dict[tuple[Site, Stack], float] = {}
        self.unread: deque[Stretch] = deque(maxlen=MOST_UNREAD_STRETCHES)

    def add_time(self, site: Site, seconds: float) -> None:
        entry = self.times.get(site)
        if entry is None:
            self.times[site] = SiteTime(seconds, seconds)
        else:
            entry.time_s += seconds
            entry.host_s += seconds

    def add_sample(self, site: Site, stack: Stack, seconds: float) -> None:
        key = (site, stack)
        if key not in self.samples and len(self.samples) >= MOST_STACKS:
            key = (site, stack._replace(frames=stack.frames[:1], callee=None))
        self.samples[key] = self.samples.get(key, 0.0) + seconds

    def add(self, other: "Tally") -> None:
        """Adds a tally whose events have not been read."""
        # The lists are copies, since the sampler's thread may be adding to it.
        for site, entry in list(other.times.items()):
            self.add_time(site, entry.host_s)
        for (site, stack), seconds in list(other.samples.items()):
            self.add_sample(site, stack, seconds)
        self.unread.extend(list(other.unread))

    def clear(self) -> None:
        self.times.clear()
        self.samples.clear()
        self.unread.clear()

    def host_s(self) -> float:
        return sum(entry.host_s for entry in list(self.times.values()))

    def read_events(self, wait: bool = False) -> None:
        """Puts the device's time in place of the host's, for the stretches that the device has got through."""
        while self.unread:
            site, start, end, host_s = self.unread[0]
            if wait:
                end.synchronize()
            elif not end.query():
                return
            self.unread.popleft()
            self.times[site].time_s += start.elapsed_time(end) / 1000 - host_s
