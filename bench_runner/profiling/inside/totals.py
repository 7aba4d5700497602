"""Adds up a process's steps, and gives its mean step."""

import itertools
from collections import deque
from typing import Any

from bench_runner.profiling.inside.sites import OTHER, Site
from bench_runner.profiling.inside.tally import Stretch, Tally
from bench_runner.profiling.inside.thread_log import Step

_SLOW_START = 2  # A first step is start-up if it takes this many times as long as the others.
_RECENT_STEPS = 32
_LEAST_TIMELINE_STEPS = 4
_TIMELINE_SPANS = 2000


class _Steps:
    """The sum of some steps. A thread's last step has no tail, so bodies and tails are counted apart."""

    def __init__(self) -> None:
        self.bodies = Tally()
        self.tails = Tally()
        self.count = 0
        self.with_tail = 0

    def add(self, step: Step, has_tail: bool) -> None:
        self.count += 1
        if has_tail:
            self.with_tail += 1
            step.add_to(self.bodies, self.tails)
        else:
            step.add_to(self.bodies, Tally())

    def total_s(self) -> float:
        return self.bodies.total_s + self.tails.total_s


class Totals:
    def __init__(self) -> None:
        self.steps = 0  # that have begun
        self.timed = _Steps()
        self.lead_in: list[Stretch] = []
        self.first_call_s = 0.0
        self.last_end_s = 0.0
        self._inspected = _Steps()
        self._first = _Steps()  # those that may be start-up
        self._recent: deque[Step] = deque(maxlen=_RECENT_STEPS)

    def has_steps(self) -> bool:
        return bool(self._recent)

    def add(self, step: Step, has_tail: bool, is_warm_up: bool) -> None:
        self.last_end_s = max(self.last_end_s, step.body_end_s)
        if has_tail and step.stretches:
            _, start_s, duration_s, _, _ = step.stretches[-1]
            self.last_end_s = max(self.last_end_s, start_s + duration_s)
        self._recent.append(step)
        if is_warm_up:
            step.is_timed = False
            self._first.add(step, has_tail)
        elif step.is_timed:
            self.timed.add(step, has_tail)
        else:
            self._inspected.add(step, has_tail)

    def read_events(self) -> None:
        self.timed.bodies.read_events()
        self.timed.tails.read_events()

    def to_json(self, launched_s: float) -> dict[str, Any]:
        """Waits for the device, so it is for when the script is over."""
        counted = next(steps for steps in (self.timed, self._inspected, self._first) if steps.count)
        tails, tail_count = self._typical_tails()
        threads_s = self.timed.total_s() + self._inspected.total_s() + self._first.total_s()  # without our own work
        slow_start_s = 0.0
        if counted is not self._first:
            slow_start_s = self._slow_start_s(counted.bodies.total_s / counted.count, tails, tail_count)
        return {
            "steps": self.steps - (self._first.count if slow_start_s else 0),
            "timed_steps": counted.count,
            "is_warm": counted is not self._first,
            "startup_s": self.first_call_s - launched_s + slow_start_s,
            "watched_s": max(0.0, min(self.last_end_s - self.first_call_s, threads_s) - slow_start_s),
            "sites": _sites_json(counted.bodies, 1) + _sites_json(tails, counted.count / tail_count),
            "timeline": self._timeline_json(launched_s),
        }

    def _typical_tails(self) -> tuple[Tally, int]:
        for steps in (self.timed, self._inspected, self._first):
            if steps.with_tail:
                return steps.tails, steps.with_tail
        # A single step has only the fetch before it.
        lead_in = Tally()
        lead_in.add_stretches(self.lead_in)
        return lead_in, 1

    def _slow_start_s(self, body_s: float, tails: Tally, tail_count: int) -> float:
        first_s = self._first.bodies.total_s
        if tails is not self._first.tails:
            first_s += self._first.tails.total_s
        if first_s > _SLOW_START * (body_s + tails.total_s / tail_count):
            return first_s
        return 0.0

    def _timeline_json(self, launched_s: float) -> list[dict[str, Any]]:
        """Returns the spans of the last timed steps in a row. Ranks end together, so theirs overlap."""
        recent = sorted(self._recent, key=lambda step: step.number)
        runs = [list(run) for is_timed, run in itertools.groupby(recent, lambda step: step.is_timed) if is_timed]
        shown = max(reversed(runs), key=lambda run: min(len(run), _LEAST_TIMELINE_STEPS), default=recent)
        spans = [
            {
                "phase": site.phase,
                "start_s": start_s - launched_s,
                "duration_s": duration_s,
                "thread": step.thread,
                "step": step.number,
                "label": site.label,
            }
            for step in shown
            for site, start_s, duration_s, _, _ in step.stretches
            if site.phase != OTHER and start_s < self.last_end_s
        ]
        return spans[-_TIMELINE_SPANS:]


def _sites_json(tally: Tally, weight: float) -> list[dict[str, Any]]:
    tally.read_events(wait=True)
    samples: dict[Site, list[dict[str, Any]]] = {}
    for (site, stack), seconds in tally.samples.items():
        samples.setdefault(site, []).append(stack.to_json() | {"time_s": seconds})
    return [
        {
            "phase": site.phase,
            "label": site.label,
            "time_s": tally.time_s(site) * weight,
            "host_s": host_s * weight,
            "samples": samples.get(site, []),
        }
        for site, host_s in tally.host_s.items()
    ]
