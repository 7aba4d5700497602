"""Predicts a step's peak at a large size from its allocations at small ones.

Each allocation is extrapolated by itself, and the peak is taken afterwards, since it moves to other phases of the step
as the sizes grow.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product

import numpy

from bench_runner.core.memory_parts import BACKWARD, PARTS, Block, Part
from bench_runner.protocol import Allocations

_EXACT, _NEAR = 1e-6, 0.05  # how far the middle probe may lie off a curve, as a share of the whole rise
# At a larger size a kernel may take another algorithm, which no small probe shows. That may need no workspace at all.
_WORKSPACE_FACTORS = (1, 0, 1.25)
_LEAST_DOUBT = 0.02
_MOST_AXES = 4  # of one tensor, that grow with the same size
_RUNTIME_DOUBT = 0.3  # Its memory is one noisy figure for each probe.

Series = tuple[tuple[float, int], ...]  # a block's bytes at each size, smallest first
RunContext = tuple[object, ...]


@dataclass(frozen=True)
class Prediction:
    bytes: int
    low_bytes: int
    high_bytes: int
    parts: dict[Part, int]
    python_bytes: int = 0  # what NumPy and Python may hold beside it
    doubt: str | None = None  # why `high_bytes` is no bound


class Scaling:
    """How the blocks of one probe grow with one size, from probes that differ from it in that size alone."""

    def __init__(self, probes: Mapping[float, Allocations], own: float, degree: int, is_chunk: bool) -> None:
        """`own` is that probe's size. An input grows with the size to the power of `degree`."""
        self._own, self._degree, self._is_chunk = own, degree, is_chunk
        self._most_degree = degree * (1 + is_chunk)
        self._is_runtime = numpy.array([block.part == "runtime" for block in _blocks_of(probes[own])])
        self._is_workspace = numpy.array([block.part == "workspace" for block in _blocks_of(probes[own])])
        counts = [Counter({(module, name): n for module, name, n in one["calls"]}) for one in probes.values()]
        steady = {call for call in counts[0] if len({own[call] for own in counts}) == 1}
        sites = {size: _by_site(_blocks_of(probes[size]), steady) for size in sorted(probes)}
        series: dict[int, Series] = {}
        for site, placed in sites[own].items():
            found = {size: [block for _, block in at[site]] for size, at in sites.items() if site in at}
            places = [place for place, _ in placed]
            if len(set(map(len, found.values()))) == 1:
                for nth, place in enumerate(places):
                    series[place] = tuple((size, abs(blocks[nth].bytes)) for size, blocks in found.items())
            elif site[2] is not None:  # One call of a kernel, whose scratch blocks come and go with the size.
                series |= zip(places, _matched_by_law(found, own, degree), strict=True)
            else:  # A loop whose turns depend on the size. Its blocks stand for all that are alive at once.
                together = tuple((size, _most_at_once(blocks)) for size, blocks in found.items())
                series |= dict.fromkeys(places, together)
        numbers = {one: number for number, one in enumerate(dict.fromkeys(series.values()))}
        self._series = list(numbers)
        self._numbers = numpy.array([numbers[series[place]] for place in range(len(series))])

    @property
    def follows_laws(self) -> bool:
        """Whether each block lies on a curve, by a probe that the curve was not fitted to. Kernels' workspace aside."""
        kept = {self._series[number] for number in self._numbers[~self._is_workspace]}
        return all(_best_power(one, self._degree)[1] < _EXACT for one in kept)

    def factors(self, size: float) -> numpy.ndarray:
        """For each block: the estimate, the least and the most."""
        grown = [
            numpy.array(_grown(one, size, self._degree, self._is_chunk)) / max(1, dict(one)[self._own])
            for one in self._series
        ]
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
        sizes[parts == "workspace"] *= _WORKSPACE_FACTORS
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


def with_fused_attention(probe: Allocations) -> numpy.ndarray:
    """Factors that leave out the scores of attention, and their gradients. A GPU's kernels never hold those."""
    blocks = _blocks_of(probe)
    in_attention = [block.operator == "aten::scaled_dot_product_attention" for block in blocks]
    scores = [
        block.bytes for block, inside in zip(blocks, in_attention, strict=True) if inside and "softmax" in block.inner
    ]
    sizes = {size // divisor for size in scores for divisor in (1, 2, 4)}  # as floats, halves and dropout's mask
    is_kept = [
        block.bytes not in sizes or not (inside or block.module == BACKWARD)
        for block, inside in zip(blocks, in_attention, strict=True)
    ]
    return numpy.array(is_kept, float)[:, None]


def _blocks_of(probe: Allocations) -> list[Block]:
    held = [Block("", "", 0, part, part, size, -1, None) for part, size in probe["held"].items()]
    return [*held, *(Block(*block) for block in probe["blocks"])]


def _by_site(blocks: Sequence[Block], steady: set[tuple[str, str]]) -> dict[RunContext, list[tuple[int, Block]]]:
    """The calls of an operator are told apart if every probe has as many."""
    sites: dict[RunContext, list[tuple[int, Block]]] = defaultdict(list)
    for place, block in enumerate(blocks):
        call = block.call if (block.module, block.operator) in steady else None
        sites[block.module, block.operator, call, block.inner, block.bytes < 0].append((place, block))
    return sites


def _most_at_once(blocks: Sequence[Block]) -> int:
    changes = [(block.begin, abs(block.bytes)) for block in blocks]
    changes += [(block.end, -block.bytes) for block in blocks if block.end is not None]
    return max(accumulate(size for _, size in sorted(changes)))


def _matched_by_law(found: Mapping[float, Sequence[Block]], own: float, degree: int) -> list[Series]:
    """A series for each block at the size `own`: with blocks of the other probes that lie on one curve, if any do."""
    unmatched = {size: [abs(block.bytes) for block in blocks] for size, blocks in found.items() if size != own}
    matched = []
    for block in found[own]:
        alone: Series = ((own, abs(block.bytes)),)
        choices = product(*([(size, one) for one in set(sizes)] for size, sizes in unmatched.items()))
        candidates = (tuple(sorted((*alone, *others))) for others in choices)
        series = next((one for one in candidates if _best_power(one, degree)[1] < _EXACT), alone)
        for size, one in set(series) - set(alone):
            unmatched[size].remove(one)
        matched.append(series)
    return matched


def _curve(series: Series, power: int, size: float) -> float:
    """Through the first and the last probe. A tensor's sides are linear in the size, so some root of its bytes is."""
    (x0, y0), (x1, y1) = series[0], series[-1]
    first, last = y0 ** (1 / power), y1 ** (1 / power)
    return float(max(0, first + (last - first) * (size - x0) / (x1 - x0)) ** power)


def _best_power(series: Series, degree: int) -> tuple[int, float]:
    """The power of its curve, and how far that misses a probe which it was not fitted to, as a share of the rise."""
    (x0, y0), (x1, y1) = series[0], series[-1]
    if y1 <= y0:
        return 1, 0.0 if all(y == y0 for _, y in series) else math.inf

    def miss(power: int) -> float:
        if len(series) == 2:  # A pure power needs only one probe to be fitted.
            return abs(y0 * (x1 / x0) ** power - y1) / (y1 - y0)
        return max(abs(_curve(series, power, x) - y) for x, y in series) / (y1 - y0)

    power = min(range(1, _MOST_AXES * degree + 1), key=miss)
    return power, miss(power)


def _grown(series: Series, size: float, degree: int, is_chunk: bool) -> tuple[float, float, float]:
    """A block's bytes at that size: the estimate, the least and the most."""
    (x0, y0), (x1, y1) = series[0], series[-1]
    sizes = [y for _, y in series]
    like_the_input = y1 * (size / x1) ** degree
    if len(series) == 1:
        return y1, min(y1, like_the_input), max(y1, like_the_input)
    if min(sizes) == max(sizes):
        return y1, y1, y1
    if y1 <= y0:
        return y1, 0, max(sizes)
    if any(later <= earlier for earlier, later in pairwise(sizes)):  # It jumps, as a kernel's scratch memory does.
        return y1, 0, like_the_input
    power, miss = _best_power(series, degree)
    best = _curve(series, power, size)
    if miss < _EXACT:
        return best, best, best
    if is_chunk and miss < _NEAR and len(series) > 2:  # Strides round a length.
        others = [_parabola(series, size)]
    else:
        others = [_curve(series, 1, size), like_the_input, _steepest(series, size)]
    if miss > _NEAR and y1 < y0 * (x1 / x0) ** (degree + 0.5):
        best = _curve(series, 1, size)
    return best, max(0, min(best, *others)), max(best, *others)


def _steepest(series: Series, size: float) -> float:
    """For a block that follows no law: it goes on with the next whole power above that of its last two probes."""
    (x0, y0), (x1, y1) = series[-2:]
    power = math.log(y1 / max(1, y0)) / math.log(x1 / x0)
    return float(y1 * (size / x1) ** math.ceil(power - _EXACT))


def _parabola(series: Series, size: float) -> float:
    points = series[-3:]
    return sum(y * math.prod((size - other) / (x - other) for other, _ in points if other != x) for x, y in points)
