"""One rank's evidence, in the form that the rules ask of it."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from pydantic import TypeAdapter

from bench_runner.profiling.findings.evidence import Evidence, Frame, Sample
from bench_runner.profiling.findings.observed import Observed, Site
from bench_runner.profiling.findings.source import Sources
from bench_runner.profiling.profile import Finding, Phase, Profile
from bench_runner.scripts.place import Place

_RESOLUTION = 0.001  # of a share. Noise can make a small cost measure as a gain.


class Process:
    def __init__(self, profile: Profile, evidence: Evidence, sources: Sources) -> None:
        self.profile = profile
        self.evidence = evidence
        self.sources = sources
        self.observed = TypeAdapter(Observed).validate_python(evidence.observed or {})
        self.samples = [sample for sample in evidence.samples if sample.stack]
        self.rank = next(rank for rank in profile.ranks if rank.rank == evidence.rank)
        self.step_s = sum(self.rank.step_phases_s.values())

    @property
    def is_on_gpu(self) -> bool:
        return self.evidence.device_idle_share is not None

    def share(self, time_s: float) -> float:
        return time_s / self.evidence.timed_s

    def sampled_share(self, samples: Iterable[Sample]) -> float:
        return self.share(sum(sample.time_s for sample in samples))

    def phase_share(self, phase: Phase) -> float:
        return self.rank.step_phases_s.get(phase, 0.0) / self.step_s

    def site_share(self, site: Site) -> float:
        """Returns the share of a site's calls, with their part of the backward passes."""
        sites = self.observed.sites
        share = self.share(site.time_s)
        if self.is_on_gpu and site.time_s:  # The host's time in a call only says how the sites compare.
            share = self.phase_share(Phase.FORWARD) * site.time_s / sum(other.time_s for other in sites)
        if site.is_trained and site.time_s:
            trained_s = sum(other.time_s for other in sites if other.is_trained)
            share += self.phase_share(Phase.BACKWARD) * site.time_s / trained_s
        return share

    def python_part(self, module: str) -> float | None:
        """Returns the part of a module's time that passes outside its kernels, if its layers were measured."""
        layers = [layer for layer in self.profile.layers if layer.module == module]
        time_s = sum(layer.forward_s + layer.backward_s for layer in layers)
        if not time_s:
            return None
        return sum(layer.python_s for layer in layers) / time_s

    def is_calling_a_module(self, frame: Frame) -> bool:
        return any(site.place == Place(frame.file, frame.line) for site in self.observed.sites)

    def code(self, place: Frame | Place) -> str:
        return self.sources[place.file].code(place.line)

    @cached_property
    def users_files(self) -> list[str]:
        """The user's files that were seen to run, those that call modules first."""
        files = [entry.file for site in self.observed.sites for entry in site.stack if entry.is_users]
        files += [loader.place.file for loader in self.observed.loaders]
        files += [frame.file for sample in (*self.samples, *self.evidence.worker_samples) for frame in sample.stack]
        return list(dict.fromkeys(files))

    def find_call(self, pattern: str) -> Place | None:
        """Returns the user's first call whose text matches the pattern, outside any model."""
        for file in self.users_files:
            for place in self.sources[file].calls(pattern):
                function = self.sources[file].function(place.line)
                if function is None or function.name != "forward":
                    return place
        return None


def finding(kind: str, place: Place | Frame, share: float, *, what: str, fix: str) -> Finding:
    share = min(max(share, _RESOLUTION), 1.0)
    return Finding(kind=kind, what=what, file=place.file, line=place.line, share=share, fix=fix)


def slowest_line(samples: Iterable[Sample]) -> tuple[Frame, float] | None:
    """Returns the innermost line with the most time, and that time."""
    times: dict[Frame, float] = defaultdict(float)
    for sample in samples:
        if sample.stack:
            times[sample.stack[0]] += sample.time_s
    return max(times.items(), key=lambda item: item[1], default=None)


def brief(place: Place | Frame) -> str:
    return f"{Path(place.file).name}:{place.line}"


def quoted(code: str) -> str:
    if not code:
        return "this line"
    return f"`{textwrap.shorten(code, 120, placeholder=' ...')}`"
