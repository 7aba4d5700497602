"""Divides one thread's time among spans, the gaps between them, and steps."""

import threading
from collections import deque
from collections.abc import Callable

from bench_runner.portable.wrapping import wholly_uncompiled
from bench_runner.profiling.inside.repeats import Repeats
from bench_runner.profiling.inside.sites import LOADER, OTHER, Site
from bench_runner.profiling.inside.stacks import Stack
from bench_runner.profiling.inside.steps import StepFinder
from bench_runner.profiling.inside.tally import DeviceEvent, Stretch, Tally

Clock = Callable[[], float]
_BEFORE_ANY_SPAN = Site(OTHER, "")
_MOST_STRETCHES = 4096  # that a step holds singly


class Step:
    """A thread's time from one step's first call to the next one's.

    Its body ends with its last call, backward pass or update, and its tail leads to the next step.
    """

    def __init__(self, number: int, thread: str, start_s: float, is_timed: bool, inspections: int) -> None:
        self.start_s = start_s
        self.number = number
        self.thread = thread
        self.is_timed = is_timed
        self.inspections = inspections  # that have begun so far
        self.stretches: list[Stretch] = []
        self.samples: list[tuple[Site, Stack, float]] = []
        self.body_end_s = start_s
        self.body_stretches = 0
        self._body_samples = 0
        self._folded: tuple[Tally, Tally] | None = None  # the body and the tail of a step with too many stretches

    def end_body(self, now_s: float) -> None:
        self.body_end_s = now_s
        self.body_stretches = len(self.stretches)
        self._body_samples = len(self.samples)
        if self._folded is not None:
            body, tail = self._folded
            body.add(tail)
            self._folded = (body, Tally())

    def add_to(self, body: Tally, tail: Tally) -> None:
        if self._folded is not None:
            body.add(self._folded[0])
            tail.add(self._folded[1])
        body.add_stretches(self.stretches[: self.body_stretches])
        tail.add_stretches(self.stretches[self.body_stretches :])
        for index, sample in enumerate(self.samples):
            tally = body if index < self._body_samples else tail
            tally.add_sample(*sample)

    def fold(self) -> None:
        folded = (Tally(), Tally())
        self.add_to(*folded)
        self._folded = folded
        self.stretches = []
        self.samples = []
        self.body_stretches = 0
        self._body_samples = 0


class ThreadLog:
    """Every instant belongs to exactly one site, the innermost, so that the phases add up."""

    def __init__(self, clock: Clock) -> None:
        self.thread = threading.current_thread()
        self.finder = StepFinder()
        self.repeats = Repeats()
        self.step: Step | None = None
        self.quiet_steps: deque[Step] = deque()  # that have ended, and are not yet in the totals
        self.steps = 0
        self.site = _BEFORE_ANY_SPAN  # that has the present instant
        self.lead_in: list[Stretch] = []  # from the last fetch before the first step
        self.is_paused = False
        self.skipped_s = 0.0  # what our own work took
        self.record_event: Callable[[], DeviceEvent | None] | None = None
        self.leftover_wait_s = 0.0  # for the end of the last epoch
        self._clock = clock
        self._outer_sites: list[Site] = []
        self._mark_s = clock()
        self._event: DeviceEvent | None = None

    @property
    def is_timed(self) -> bool:
        return self.step is not None and self.step.is_timed

    @wholly_uncompiled
    def enter(self, site: Site) -> float:
        """Begins a span, and returns the time."""
        now_s = self.account()
        self._outer_sites.append(self.site)
        self.site = site
        return now_s

    def enter_after_skipping(self, site: Site) -> float:
        """Begins a span after work of our own, which began at the last mark. Returns the time."""
        self.skip()
        self._outer_sites.append(self.site)
        self.site = site
        return self._mark_s

    @wholly_uncompiled
    def leave(self) -> float:
        """Ends the innermost span, and returns the time."""
        now_s = self.account()
        site = self.site
        if site.extends_body and self.step is not None:
            self.step.end_body(now_s)
        outer = self._outer_sites.pop()
        self.site = site.gap if outer.phase == OTHER else outer
        return now_s

    def account(self) -> float:
        """Gives the time since the last mark to the present site, and returns the time."""
        now_s = self._clock()
        start = self._event
        if self.record_event is not None:
            self._event = self.record_event()
        stretch = (self.site, self._mark_s, now_s - self._mark_s, start, self._event)
        self._mark_s = now_s
        step = self.step
        if step is None:
            self._add_to_lead_in(stretch)
            return now_s
        step.stretches.append(stretch)
        if len(step.stretches) > _MOST_STRETCHES:
            step.fold()
        return now_s

    def skip(self) -> None:
        """Leaves the host's time since the last mark out, as our own."""
        now_s = self._clock()
        self.skipped_s += now_s - self._mark_s
        self._mark_s = now_s

    def restart(self) -> None:
        """Does the same for the device's time."""
        self.skip()
        if self.record_event is not None:
            self._event = self.record_event()

    def _add_to_lead_in(self, stretch: Stretch) -> None:
        if self.site.phase == LOADER:
            self.lead_in = [stretch]
        elif 0 < len(self.lead_in) < _MOST_STRETCHES:
            self.lead_in.append(stretch)
