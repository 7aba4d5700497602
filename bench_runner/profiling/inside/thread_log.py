"""Divides one thread's time among spans, the gaps between them, and steps."""

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from bench_runner.profiling.inside.sites import LOADER, OTHER, Site
from bench_runner.profiling.inside.steps import StepFinder
from bench_runner.profiling.inside.tally import DeviceEvent, Stretch, Tally
from bench_runner.scripts.place import Place

Clock = Callable[[], float]
_BEFORE_ANY_SPAN = Site(OTHER, "", Place("", 0))


class Step:
    """A thread's time from one step's first call to the next one's.

    Its body ends with its last call, backward pass or update, and its tail leads to the next step.
    """

    __slots__ = ("body", "body_end_s", "inspections", "is_timed", "number", "start_s", "tail", "thread")

    def __init__(self, number: int, thread: str, start_s: float, is_timed: bool) -> None:
        self.number = number
        self.thread = thread
        self.start_s = start_s
        self.body_end_s = start_s
        self.is_timed = is_timed
        self.inspections = 0  # that had begun before it
        self.body = Tally()
        self.tail = Tally()


class TimelineEntry(NamedTuple):
    site: Site
    start_s: float
    duration_s: float
    step: int
    thread: str


class ThreadLog:
    """Every instant belongs to exactly one site, the innermost, so that the phases add up."""

    def __init__(self, clock: Clock, timeline: deque[TimelineEntry]) -> None:
        self.thread = threading.current_thread()
        self.finder = StepFinder()
        self.step: Step | None = None
        self.steps = 0
        self.site = _BEFORE_ANY_SPAN  # that has the present instant
        self.lead_in = Tally()  # from the last fetch before the first step
        self.is_paused = False
        self.skipped_s = 0.0
        self.record_event: Callable[[], DeviceEvent | None] | None = None
        self.leftover_wait_s = 0.0  # for the end of the last epoch
        self.fetch_cpu_s = 0.0  # the thread's CPU time when the present fetch began
        self._clock = clock
        self._timeline = timeline
        self._outer_sites: list[Site] = []
        self._mark_s = clock()
        self._event: DeviceEvent | None = None

    @property
    def is_timed(self) -> bool:
        return self.step is not None and self.step.is_timed

    @property
    def open_tally(self) -> Tally:
        """The tally that the present instant goes to."""
        if self.step is None:
            return self.lead_in
        return self.step.tail

    def enter(self, site: Site) -> float:
        """Begins a span, and returns the time."""
        now_s = self.account()
        if self.step is None and site.phase == LOADER:
            self.lead_in = Tally()
        self._outer_sites.append(self.site)
        self.site = site
        return now_s

    def leave(self) -> float:
        """Ends the innermost span, and returns the time."""
        now_s = self.account()
        if self.site.extends_body:
            self.extend_body(now_s)
        outer = self._outer_sites.pop()
        if outer.phase == OTHER:
            self.site = self.site.gap
        else:
            self.site = outer
        return now_s

    def extend_body(self, now_s: float) -> None:
        step = self.step
        if step is not None:
            step.body.add(step.tail)
            step.tail.clear()
            step.body_end_s = now_s

    def account(self) -> float:
        """Gives the time since the last mark to the present site, and returns the time."""
        now_s = self._clock()
        site = self.site
        step = self.step
        duration_s = now_s - self._mark_s
        tally = self.open_tally
        tally.add_time(site, duration_s)
        if step is not None and site.phase != OTHER:
            self._timeline.append(TimelineEntry(site, self._mark_s, duration_s, step.number, step.thread))
        self._mark_s = now_s
        if self.record_event is not None:
            start = self._event
            self._event = self.record_event()
            if start is not None and self._event is not None:
                tally.unread.append(Stretch(site, start, self._event, duration_s))
        return now_s

    def skip(self) -> float:
        """Leaves the time since the last mark out, and returns how long that was."""
        skipped_s = self._clock() - self._mark_s
        self._mark_s += skipped_s
        self.skipped_s += skipped_s
        if self.record_event is not None:
            self._event = self.record_event()
        return skipped_s
