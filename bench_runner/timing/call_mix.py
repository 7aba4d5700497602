"""The calls of a replay as the supervisor knows them, by their shapes: which to time, and what their times say."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from bench_runner.core.row import SizeFigures
from bench_runner.core.spreading import spread
from bench_runner.protocol import CallShape

CallTimes = dict[int, list[float]]  # the seconds of each call that was timed, pass by pass

_MOST_RANGES = 5
_MOST_NEEDED_CALLS = 5  # in a range. A short replay's ranges have fewer.
_NARROW = 1.1  # A range whose sizes differ by less is not split.
_NEAR = 1.5  # A call that is not timed has a timed one within this factor of its size.
_LEAST_TIMED = 3
_COMMON_EVERY = 3


@dataclass(frozen=True)
class CallMix:
    """The calls of one pass. They are named by their indices."""

    calls: Sequence[CallShape]

    @cached_property
    def sizes(self) -> list[int]:
        return [max(1, call["size"]) for call in self.calls]

    @cached_property
    def ranked(self) -> list[int]:
        """The calls, from the smallest to the largest."""
        return sorted(range(len(self.calls)), key=self.sizes.__getitem__)

    @cached_property
    def with_rare_shape(self) -> set[int]:
        """The calls whose shapes no other call has. Their share estimates how often a new input brings a new shape."""
        counts = Counter(call["kind"] for call in self.calls)
        return {index for index, call in enumerate(self.calls) if counts[call["kind"]] == 1}

    @cached_property
    def ranges(self) -> list[list[int]]:
        """The calls in each range of sizes. The widest is halved on a log scale, while both halves have enough."""
        least = min(_MOST_NEEDED_CALLS, max(1, len(self.calls) // 6))
        ranges = [self.ranked]
        while len(ranges) < _MOST_RANGES:
            cuts = {place: self._cut(members, least) for place, members in enumerate(ranges)}
            places = [place for place, cut in cuts.items() if cut]
            if not places:
                break
            place = max(places, key=lambda place: self._width(ranges[place]))
            members = ranges[place]
            ranges[place : place + 1] = [members[: cuts[place]], members[cuts[place] :]]
        return ranges

    def _width(self, members: list[int]) -> float:
        return self.sizes[members[-1]] / self.sizes[members[0]]

    def _cut(self, members: list[int], least: int) -> int | None:
        """Returns how many of a range's calls its lower half gets, or None if it cannot be halved."""
        sizes = [math.log(self.sizes[index]) for index in members]
        middle = (sizes[0] + sizes[-1]) / 2
        cuts = [cut for cut in range(least, len(sizes) - least + 1) if sizes[cut - 1] < sizes[cut]]
        if not cuts or self._width(members) < _NARROW:
            return None
        return min(cuts, key=lambda cut: max(sizes[cut - 1] - middle, middle - sizes[cut]))

    def order(self, part: int, parts: int, takes_whole_part: bool) -> tuple[list[int], int]:
        """Returns all calls in the order in which one of several processes takes them, and how many it must take.

        It starts with calls of all sizes, so it can stop anywhere after those. Its part is every n-th call by size.
        Among those lie calls that every process takes, which show how the processes differ.
        """
        in_part = spread(self.ranked[part::parts])
        common = iter(spread(self.ranked))
        preferred = []
        for turn, index in enumerate(in_part):
            preferred.append(index)
            if parts > 1 and turn % _COMMON_EVERY == _COMMON_EVERY - 1:
                preferred.append(next(common))
        required = set(preferred)
        preferred += common
        first = [members[len(members) // 2] for members in self.ranges]
        for index in preferred:
            size = self.sizes[index]
            if not any(1 / _NEAR <= self.sizes[other] / size <= _NEAR for other in first):
                first.append(index)
        needed = len(required.union(first)) if takes_whole_part else max(len(first), _LEAST_TIMED)
        return list(dict.fromkeys([*first, *preferred])), needed

    def completed(self, seconds: Mapping[int, float]) -> list[float]:
        """Returns a time for each call. That of one which was not timed is interpolated by its size."""
        import numpy  # which planning need not wait for

        by_size = defaultdict(list)
        for index, time_s in seconds.items():
            by_size[self.sizes[index]].append(time_s)
        known = sorted(by_size)
        sizes = numpy.array(self.sizes)
        estimates = numpy.interp(sizes, known, [statistics.fmean(by_size[size]) for size in known])
        estimates *= sizes / sizes.clip(known[0], known[-1])
        return [seconds.get(index, estimate) for index, estimate in enumerate(estimates.tolist())]

    def typical_times(self, processes: Iterable[CallTimes]) -> list[float]:
        """Returns each call's median time in these processes, which weigh the same."""
        medians = defaultdict(list)
        for times in processes:
            for index, seconds in times.items():
                medians[index].append(statistics.median(seconds))
        return self.completed({index: statistics.median(seconds) for index, seconds in medians.items()})

    def by_size(self, times: Sequence[float], baseline_times: Sequence[float] | None = None) -> list[SizeFigures]:
        """Returns the figures of each range, from a time for each call."""
        figures = []
        for members in self.ranges:
            time_s = sum(times[index] for index in members)
            baseline_time_s = None
            speedup = None
            if baseline_times and time_s:
                baseline_time_s = sum(baseline_times[index] for index in members)
                speedup = baseline_time_s / time_s
            figures.append(
                SizeFigures(
                    from_size=self.calls[members[0]]["size"],
                    to_size=self.calls[members[-1]]["size"],
                    shape=self.calls[members[len(members) // 2]]["shape"],
                    calls=len(members),
                    time_s=time_s,
                    baseline_time_s=baseline_time_s,
                    speedup=speedup,
                )
            )
        return figures
