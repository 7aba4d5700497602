"""Predicts a step's peak at a large size from its allocations at small ones.

Each allocation is extrapolated by itself, and the peak is taken afterwards, since it moves to other phases of the step
as the sizes grow.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy

from bench_runner.protocol import Allocations
from bench_runner.specs.memory_parts import PARTS, Block, Part

_EXACT, _NEAR = 1e-6, 0.05  # how far the middle probe may lie off a curve, as a share of the whole rise
# A kernel may take another algorithm at a larger size, which no small probe shows.
_WORKSPACE_DOUBT, _LEAST_DOUBT = 0.25, 0.02
_RUNTIME_DOUBT = 0.3  # Its memory is one noisy figure for each probe.

Series = tuple[tuple[float, int], ...]  # a block's bytes at each size, smallest first
Site = tuple[object, ...]


@dataclass(frozen=True)
class Prediction:
    bytes: int
    low_bytes: int
    high_bytes: int
    parts: dict[Part, int]


class Scaling:
    """How the blocks of one probe grow with one size, from probes that differ from it in that size alone."""

    def __init__(self, probes: Mapping[float, Allocations], own: float, degree: int, is_chunk: bool) -> None:
        """`own` is that probe's size. An input grows with the size to the power of `degree`."""
        self._own, self._degree = own, degree
        self._most_degree = degree * (1 + is_chunk)
        self._is_runtime = numpy.array([block.part == "runtime" for block in _blocks_of(probes[own])])
        counts = [Counter({(module, name): n for module, name, n in one["calls"]}) for one in probes.values()]
        steady = {call for call in counts[0] if len({own[call] for own in counts}) == 1}
        sites = {size: _by_site(_blocks_of(probes[size]), steady) for size in sorted(probes)}
        series: dict[int, Series] = {}
        for site, placed in sites[own].items():
            found = {size: [block for _, block in at[site]] for size, at in sites.items() if site in at}
            if len(set(map(len, found.values()))) == 1:
                for nth, (place, _) in enumerate(placed):
                    series[place] = tuple((size, abs(blocks[nth].bytes)) for size, blocks in found.items())
            else:  # A loop whose turns depend on the size. Its blocks stand for all that are alive at once.
                together = tuple((size, _most_at_once(blocks)) for size, blocks in found.items())
                series |= {place: together for place, _ in placed}
        numbers = {one: number for number, one in enumerate(dict.fromkeys(series.values()))}
        self._series = list(numbers)
        self._numbers = numpy.array([numbers[series[place]] for place in range(len(series))])

    def factors(self, size: float) -> numpy.ndarray:
        """For each block: the estimate, the least and the most."""
        grown = [numpy.array(_grown(one, size, self._degree)) / max(1, dict(one)[self._own]) for one in self._series]
        factors: numpy.ndarray = numpy.array(grown)[self._numbers]
        # A runtime's one figure hides a peak that has yet to overtake it. None can outgrow the input, or its square.
        factors[self._is_runtime, 2] = max(1.0, (size / self._own) ** self._most_degree)
        return factors


def predict(probe: Allocations, factors: Sequence[numpy.ndarray] = (), more_inputs: float = 1.0) -> Prediction:
    """`factors` are those of each axis. The inputs grow by `more_inputs` on top."""
    blocks = _blocks_of(probe)
    parts = numpy.array([block.part for block in blocks])
    sizes = numpy.array([[block.bytes] * 3 for block in blocks], float) * math.prod(factors)
    sizes[parts == "inputs"] *= more_inputs
    if factors:
        sizes[parts == "workspace"] *= (1, 1 - _WORKSPACE_DOUBT, 1 + _WORKSPACE_DOUBT)
        sizes[parts == "runtime", 1] *= 1 - _RUNTIME_DOUBT
    last = max(block.begin if block.end is None else block.end for block in blocks) + 2
    begins = numpy.array([block.begin + 1 for block in blocks])
    ends = numpy.array([last if block.end is None else block.end + 1 for block in blocks])
    changes = numpy.zeros((last + 1, 3))
    numpy.add.at(changes, begins, sizes)
    numpy.add.at(changes, ends, -sizes)
    levels = changes.cumsum(0)
    moment, (peak, low, high) = levels[:, 0].argmax(), levels.max(0)
    is_live, doubt = (begins <= moment) & (moment < ends), _LEAST_DOUBT * bool(factors)
    by_part = {part: round(sizes[is_live & (parts == part), 0].sum()) for part in PARTS}
    low, high = min(low, peak) * (1 - doubt), max(high, peak) * (1 + doubt)
    return Prediction(round(peak), round(low), round(high), {part: size for part, size in by_part.items() if size})


def _blocks_of(probe: Allocations) -> list[Block]:
    held = [Block("", "", 0, part, part, size, -1, None) for part, size in probe["held"].items()]
    return [*held, *(Block(*block) for block in probe["blocks"])]


def _by_site(blocks: Sequence[Block], steady: set[tuple[str, str]]) -> dict[Site, list[tuple[int, Block]]]:
    """The calls of an operator are told apart if every probe has as many."""
    sites: dict[Site, list[tuple[int, Block]]] = defaultdict(list)
    for place, block in enumerate(blocks):
        call = block.call if (block.module, block.operator) in steady else None
        sites[block.module, block.operator, call, block.inner, block.bytes < 0].append((place, block))
    return sites


def _most_at_once(blocks: Sequence[Block]) -> int:
    changes = [(block.begin, abs(block.bytes)) for block in blocks]
    changes += [(block.end, -block.bytes) for block in blocks if block.end is not None]
    return max(accumulate(size for _, size in sorted(changes)))


def _grown(series: Series, size: float, degree: int) -> tuple[float, float, float]:
    """A tensor's sides are linear in the size, so some root of its bytes is. Attention doubles the degree."""
    (x0, y0), (x1, y1) = series[0], series[-1]
    sizes = [y for _, y in series]
    like_the_input = y1 * (size / x1) ** degree
    if len(series) == 1:
        return like_the_input, min(y1, like_the_input), max(y1, like_the_input)
    if min(sizes) == max(sizes):
        return y1, y1, y1
    if y1 <= y0:
        return y1, 0, max(sizes)

    def curve(power: int, x: float) -> float:
        first, last = y0 ** (1 / power), y1 ** (1 / power)
        return float(max(0, first + (last - first) * (x - x0) / (x1 - x0)) ** power)

    def miss(power: int) -> float:
        if len(series) == 2:  # With no probe between, only a pure power can be told.
            return abs(y0 * (x1 / x0) ** power - y1) / (y1 - y0)
        return max(abs(curve(power, x) - y) for x, y in series) / (y1 - y0)

    power = min(range(1, 2 * degree + 1), key=miss)
    best = curve(power, size)
    if miss(power) < _EXACT:
        return best, best, best
    others = [curve(1, size), like_the_input] if len(series) == 2 or miss(power) > _NEAR else [_parabola(series, size)]
    if miss(power) > _NEAR:
        best = curve(1 if y1 < y0 * (x1 / x0) ** (degree + 0.5) else power, size)
    return best, max(0, min(best, *others)), max(best, *others)


def _parabola(series: Series, size: float) -> float:
    points = series[-3:]
    return sum(y * math.prod((size - other) / (x - other) for other, _ in points if other != x) for x, y in points)
