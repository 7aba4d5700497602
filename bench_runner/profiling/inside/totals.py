"""Adds up a process's steps, and gives its mean step."""

from collections import deque
from typing import Any

from bench_runner.profiling.inside.sites import LOADER, OTHER, Site
from bench_runner.profiling.inside.stacks import Stack
from bench_runner.profiling.inside.tally import Tally
from bench_runner.profiling.inside.thread_log import Step, TimelineEntry

_SLOW_START = 2  # A first step is start-up if it takes this many times as long as the others.
_TIMELINE_STEPS = 12
_TIMELINE_SPANS = 2000


def new_timeline() -> deque[TimelineEntry]:
    return deque(maxlen=_TIMELINE_SPANS)


class _Sum:
    """A tally of like parts of steps."""

    def __init__(self) -> None:
        self.tally = Tally()
        self.count = 0

    def add(self, tally: Tally) -> None:
        self.tally.add(tally)
        self.count += 1


class Totals:
    """The last step has no tail, so bodies and tails are averaged apart."""

    def __init__(self, timeline: deque[TimelineEntry]) -> None:
        self.steps = 0  # that have begun
        self.timed_s = 0.0
        self.timeline = timeline
        self.lead_in = Tally()
        self.first_call_s = 0.0
        self.last_end_s = 0.0
        self.skipped_s = 0.0  # what starting and ending inspections took
        self._bodies = _Sum()
        self._tails = _Sum()
        self._untimed_bodies = _Sum()
        self._untimed_tails = _Sum()
        self._first_bodies = _Sum()  # of the steps that may be start-up
        self._first_tails = _Sum()
        self._untimed_numbers: deque[int] = deque(maxlen=_TIMELINE_SPANS)

    @property
    def timed_steps(self) -> int:
        return self._bodies.count

    def has_steps(self) -> bool:
        return self._first_bodies.count + self._untimed_bodies.count + self._bodies.count > 0

    def add(self, step: Step, has_tail: bool, is_warm_up: bool = False) -> None:
        self.last_end_s = max(self.last_end_s, step.body_end_s)
        if is_warm_up or step.number == 0:
            bodies = self._first_bodies
            tails = self._first_tails
        elif step.is_timed:
            bodies = self._bodies
            tails = self._tails
            self.timed_s += step.body.host_s() + step.tail.host_s()
        else:
            bodies = self._untimed_bodies
            tails = self._untimed_tails
        if bodies is not self._bodies:
            self._untimed_numbers.append(step.number)
        bodies.add(step.body)
        if has_tail:
            tails.add(step.tail)

    def read_events(self) -> None:
        self._bodies.tally.read_events()
        self._tails.tally.read_events()

    def to_json(self, launched_s: float) -> dict[str, Any]:
        """Waits for the device, so it is for when the script is over."""
        bodies = next(part for part in (self._bodies, self._untimed_bodies, self._first_bodies) if part.count)
        tails = self._typical_tails()
        parts = [(bodies.tally, 1.0), (tails.tally, bodies.count / tails.count)]
        for tally, _ in parts:
            tally.read_events(wait=True)
        startup_s = self.first_call_s - launched_s
        slow_start_s = self._slow_start_s(bodies, tails)
        return {
            "steps": self.steps,
            "timed_steps": bodies.count,
            "is_warm": bodies is not self._first_bodies,
            "startup_s": startup_s + slow_start_s,
            "watched_s": max(0.0, self.last_end_s - self.first_call_s - slow_start_s - self.skipped_s),
            "sites": _sites_json(parts),
            "timeline": self._timeline_json(launched_s),
        }

    def _typical_tails(self) -> _Sum:
        for tails in (self._tails, self._untimed_tails, self._first_tails):
            if tails.count:
                return tails
        # A single step has only the fetch before it.
        lead_in = _Sum()
        lead_in.count = 1
        if any(site.phase == LOADER for site in self.lead_in.times):
            lead_in.tally = self.lead_in
        return lead_in

    def _slow_start_s(self, bodies: _Sum, tails: _Sum) -> float:
        if bodies is self._first_bodies:
            return 0.0
        first_s = self._first_bodies.tally.host_s()
        if tails is not self._first_tails:
            first_s += self._first_tails.tally.host_s()
        step_s = bodies.tally.host_s() / bodies.count + tails.tally.host_s() / tails.count
        if first_s > _SLOW_START * step_s:
            return first_s
        return 0.0

    def _timeline_json(self, launched_s: float) -> list[dict[str, Any]]:
        entries = list(self.timeline)
        numbers = sorted({entry.step for entry in entries})
        if len(entries) == _TIMELINE_SPANS and len(numbers) > 1:
            del numbers[0]  # Its beginning is gone.
        shown = _longest_run(numbers, left_out=set(self._untimed_numbers)) or numbers
        shown = shown[-_TIMELINE_STEPS:]
        return [
            {
                "phase": entry.site.phase,
                "start_s": entry.start_s - launched_s,
                "duration_s": entry.duration_s,
                "thread": entry.thread,
                "step": entry.step,
                "label": entry.site.label,
            }
            for entry in entries
            if entry.step in shown and entry.start_s < self.last_end_s
        ]


def _longest_run(numbers: list[int], left_out: set[int]) -> list[int]:
    runs: list[list[int]] = [[]]
    for number in numbers:
        if number in left_out:
            runs.append([])
        else:
            runs[-1].append(number)
    return max(runs, key=len)


def _sites_json(parts: list[tuple[Tally, float]]) -> list[dict[str, Any]]:
    """A site may stand here twice, for the bodies and the tails, and each has its own samples."""
    found = []
    for tally, weight in parts:
        samples: dict[Site, list[tuple[Stack, float]]] = {}
        for (site, stack), seconds in tally.samples.items():
            samples.setdefault(site, []).append((stack, seconds))
        for site, entry in tally.times.items():
            found.append(
                {
                    "phase": site.phase,
                    "label": "" if site.phase == OTHER else site.label,
                    "time_s": max(0.0, entry.time_s) * weight,
                    "host_s": entry.host_s * weight,
                    "samples": [stack.to_json() | {"time_s": seconds} for stack, seconds in samples.get(site, [])],
                }
            )
    return found
