"""What the watcher reports of one process, and the phases that follow from it."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from bench_runner.profiling.findings.evidence import Frame, Sample
from bench_runner.profiling.profile import Phase, Span

_IDLE = "idle"


class SampledStack(BaseModel):
    frames: list[tuple[str, int, str]]
    callee: str | None
    phase: str | None  # that the stack shows, within a gap
    time_s: float

    def as_sample(self, phase: Phase, time_s: float) -> Sample:
        stack = tuple(Frame(*frame) for frame in self.frames)
        return Sample(phase=phase, stack=stack, callee=self.callee, time_s=time_s)


class TimedSite(BaseModel):
    """A kind of span, or the gaps after it, over the timed steps."""

    phase: Phase
    label: str
    time_s: float  # by the device's clock, where there is one
    host_s: float
    samples: list[SampledStack]

    def shares(self) -> Iterator[tuple[Phase, SampledStack, float]]:
        """Yields each stack with its phase, and its share of the site. A thread's idle time is left out."""
        sampled_s = sum(stack.time_s for stack in self.samples)
        for stack in self.samples:
            if stack.phase != _IDLE:
                yield Phase(stack.phase or self.phase), stack, stack.time_s / sampled_s


class CalledModule(BaseModel):
    name: str
    method: str
    file: str
    line: int
    parameters: int
    calls: int
    shapes: list[list[list[int]]]
    distinct_shapes: int
    time_s: float  # on the host, of all calls
    device: str


class CutOffStep(BaseModel):
    """A step within which the script was stopped."""

    duration_s: float
    place: str
    is_counted: bool  # since there was no other


class WatchedProcess(BaseModel):
    rank: int | None
    steps: int
    timed_steps: int
    is_warm: bool  # False if only the first step could be timed
    startup_s: float
    watched_s: float
    ending_s: float
    cut_off: list[CutOffStep]
    sites: list[TimedSite]
    modules: list[CalledModule]
    timeline: list[Span]
    worker_samples: list[SampledStack]
    observed: dict[str, Any]  # by observer
    faults: dict[str, str]  # the error of each observer that has failed, and so has no result

    def phases_s(self) -> dict[Phase, float]:
        """Returns the time of each phase over the timed steps."""
        phases_s = dict.fromkeys(Phase, 0.0)
        for site in self.sites:
            if not site.samples:
                phases_s[site.phase] += site.time_s
            for phase, _, share in site.shares():
                phases_s[phase] += share * site.time_s
        return phases_s

    def timed_s(self) -> float:
        return sum(self.phases_s().values())

    def forward_s(self, module: str) -> float:
        """Returns a module's time over the timed steps."""
        return sum(site.time_s for site in self.sites if site.phase is Phase.FORWARD and site.label == module)

    def samples(self, on_host: bool) -> list[Sample]:
        """Returns the stacks of the timed steps, whose times add up to those that the hooks measured."""
        samples = []
        for site in self.sites:
            time_s = site.host_s if on_host else site.time_s
            samples += [stack.as_sample(phase, share * time_s) for phase, stack, share in site.shares()]
        return samples
