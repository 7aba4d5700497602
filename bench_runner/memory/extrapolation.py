"""Predicts a step's peak at a large size from its allocations at small ones.

Each allocation is extrapolated by itself, and the peak is taken afterwards, since it moves to other phases of the step
as the sizes grow.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from typing import NamedTuple

import numpy

from bench_runner.core.memory_parts import BACKWARD, PARTS, Block, Part
from bench_runner.memory.growth import Series, follows_a_law, grow
from bench_runner.protocol import Allocations

# An array of bytes or of factors has a row for each block, and these columns.
_ESTIMATE, _LEAST, _MOST = range(3)
# At a larger size a kernel may take another algorithm, which no small probe shows. That may need no workspace at all.
_WORKSPACE_FACTORS = (1, 0, 1.25)
_LEAST_DOUBT = 0.02
_RUNTIME_DOUBT = 0.3  # A runtime's memory is one noisy figure for each probe.


@dataclass(frozen=True)
class Prediction:
    """A step's peak, with the range that it is expected to lie in."""

    bytes: int
    low_bytes: int
    high_bytes: int
    parts: dict[Part, int]
    python_bytes: int = 0  # what NumPy and Python may hold beside it
    doubt: str | None = None  # why `high_bytes` is no bound


class _Site(NamedTuple):
    """Where in a step a block is allocated. It finds the same block in the probes of other sizes."""

    module: str
    operator: str
    call: int | None  # None if the number of calls depends on the size
    inner: str
    is_free: bool


class Scaling:
    """How the blocks of one probe, the base, grow with one size, from probes that differ in that size alone."""

    def __init__(self, probes: Mapping[float, Allocations], base_size: float, degree: int, is_chunk: bool) -> None:
        """`probes` are by size, and include the base. An input grows with the size to the power of `degree`."""
        self._base_size = base_size
        self._degree = degree
        self._is_chunk = is_chunk
        blocks = _blocks_of(probes[base_size])
        self._is_runtime = numpy.array([block.part == "runtime" for block in blocks])
        self._is_workspace = numpy.array([block.part == "workspace" for block in blocks])
        # Many blocks grow alike, so each distinct series is fitted only once.
        series_by_block = _series_by_block(probes, base_size, degree)
        numbers = {series: number for number, series in enumerate(dict.fromkeys(series_by_block))}
        self._distinct_series = list(numbers)
        self._series_numbers = numpy.array([numbers[series] for series in series_by_block])

    @property
    def follows_laws(self) -> bool:
        """Whether each block lies on a curve, by a probe that the curve was not fitted to. Kernels' workspace aside."""
        numbers = set(self._series_numbers[~self._is_workspace])
        return all(follows_a_law(self._distinct_series[number], self._degree) for number in numbers)

    def factors(self, size: float) -> numpy.ndarray:
        """Returns how many times as large each block is at that size: the estimate, the least and the most."""
        by_series = []
        for series in self._distinct_series:
            base_bytes = dict(series)[self._base_size]
            by_series.append(numpy.array(grow(series, size, self._degree, self._is_chunk)) / max(1, base_bytes))
        factors: numpy.ndarray = numpy.array(by_series)[self._series_numbers]
        # A runtime's one figure hides a peak that has yet to overtake it. None can outgrow the input, or its square.
        most_degree = 2 * self._degree if self._is_chunk else self._degree
        factors[self._is_runtime, _MOST] = max(1.0, (size / self._base_size) ** most_degree)
        return factors


def predict(probe: Allocations, factors: Sequence[numpy.ndarray] = (), input_factor: float = 1.0) -> Prediction:
    """Returns the peak of a probe's step once its blocks have grown by each of `factors`.

    The inputs grow by `input_factor` on top of those.
    """
    blocks = _blocks_of(probe)
    parts = numpy.array([block.part for block in blocks])
    sizes = numpy.array([[block.bytes] * 3 for block in blocks], float) * math.prod(factors)
    sizes[parts == "inputs"] *= input_factor
    doubt = 0.0
    if factors:
        sizes[parts == "workspace"] *= _WORKSPACE_FACTORS
        sizes[parts == "runtime", _LEAST] *= 1 - _RUNTIME_DOUBT
        doubt = _LEAST_DOUBT

    begins, ends = _lifetimes(blocks)
    changes = numpy.zeros((ends.max() + 1, 3))
    numpy.add.at(changes, begins, sizes)
    numpy.add.at(changes, ends, -sizes)
    levels = changes.cumsum(0)
    peak, low, high = levels.max(0)
    peak_moment = levels[:, _ESTIMATE].argmax()
    is_live = (begins <= peak_moment) & (peak_moment < ends)
    by_part = {part: round(sizes[is_live & (parts == part), _ESTIMATE].sum()) for part in PARTS}
    return Prediction(
        bytes=round(peak),
        low_bytes=round(min(low, peak) * (1 - doubt)),
        high_bytes=round(max(high, peak) * (1 + doubt)),
        parts={part: size for part, size in by_part.items() if size},
    )


def with_fused_attention(probe: Allocations) -> numpy.ndarray:
    """Returns factors that leave out the scores of attention, and their gradients. A GPU's kernels never hold those."""

    def is_in_attention(block: Block) -> bool:
        return block.operator == "aten::scaled_dot_product_attention"

    blocks = _blocks_of(probe)
    softmax_sizes = [block.bytes for block in blocks if is_in_attention(block) and "softmax" in block.inner]
    score_sizes = {size // divisor for size in softmax_sizes for divisor in (1, 2, 4)}  # floats, halves, dropout's mask

    def holds_scores(block: Block) -> bool:
        return block.bytes in score_sizes and (is_in_attention(block) or block.module == BACKWARD)

    return numpy.array([not holds_scores(block) for block in blocks], float)[:, None]


def _blocks_of(probe: Allocations) -> list[Block]:
    """Returns a block for each part that is held when the step begins, and then the step's own blocks."""
    held = [
        Block(module="", operator="", call=0, inner=part, part=part, bytes=size, begin=-1, end=None)
        for part, size in probe["held"].items()
    ]
    return [*held, *(Block(*block) for block in probe["blocks"])]


def _lifetimes(blocks: Sequence[Block]) -> tuple[numpy.ndarray, numpy.ndarray]:
    """Returns the moment at which each block begins, and that at which it ends. Moment 0 is before the step."""
    after_the_step = max(block.begin if block.end is None else block.end for block in blocks) + 2
    begins = numpy.array([block.begin + 1 for block in blocks])
    ends = numpy.array([after_the_step if block.end is None else block.end + 1 for block in blocks])
    return begins, ends


def _series_by_block(probes: Mapping[float, Allocations], base_size: float, degree: int) -> list[Series]:
    """Returns for each block of the base probe its bytes in every probe that has it."""
    steady_calls = _steady_calls(list(probes.values()))
    blocks_by_size = {size: _blocks_of(probes[size]) for size in sorted(probes)}
    sites_by_size = {size: _indices_by_site(blocks, steady_calls) for size, blocks in blocks_by_size.items()}
    series_by_index: dict[int, Series] = {}
    for site, indices in sites_by_size[base_size].items():
        site_blocks = {
            size: [blocks_by_size[size][index] for index in sites[site]]
            for size, sites in sites_by_size.items()
            if site in sites
        }
        if all(len(blocks) == len(indices) for blocks in site_blocks.values()):
            for nth, index in enumerate(indices):
                series_by_index[index] = tuple((size, abs(blocks[nth].bytes)) for size, blocks in site_blocks.items())
        elif site.call is not None:  # One call of a kernel, whose scratch blocks come and go with the size.
            series_by_index |= zip(indices, _matched_by_law(site_blocks, base_size, degree), strict=True)
        else:  # A loop whose turns depend on the size. Its blocks stand for all that are alive at once.
            together = tuple((size, _most_at_once(blocks)) for size, blocks in site_blocks.items())
            series_by_index |= dict.fromkeys(indices, together)
    return [series_by_index[index] for index in range(len(series_by_index))]


def _steady_calls(probes: Sequence[Allocations]) -> set[tuple[str, str]]:
    """Returns each module and operator that it calls equally often in every probe."""
    first, *others = (Counter({(module, name): count for module, name, count in probe["calls"]}) for probe in probes)
    return {call for call in first if all(counts[call] == first[call] for counts in others)}


def _indices_by_site(blocks: Sequence[Block], steady_calls: set[tuple[str, str]]) -> dict[_Site, list[int]]:
    """The calls of an operator are told apart only if every probe has as many."""
    indices: dict[_Site, list[int]] = defaultdict(list)
    for index, block in enumerate(blocks):
        call = block.call if (block.module, block.operator) in steady_calls else None
        indices[_Site(block.module, block.operator, call, block.inner, is_free=block.bytes < 0)].append(index)
    return indices


def _most_at_once(blocks: Sequence[Block]) -> int:
    changes = [(block.begin, abs(block.bytes)) for block in blocks]
    changes += [(block.end, -block.bytes) for block in blocks if block.end is not None]
    return max(accumulate(size for _, size in sorted(changes)))


def _matched_by_law(blocks_by_size: Mapping[float, Sequence[Block]], base_size: float, degree: int) -> list[Series]:
    """Returns a series for each block at the base size, with the other probes' blocks that lie on its curve."""
    unmatched = {
        size: [abs(block.bytes) for block in blocks] for size, blocks in blocks_by_size.items() if size != base_size
    }
    matched = []
    for block in blocks_by_size[base_size]:
        base_point = (base_size, abs(block.bytes))
        points_by_probe = [[(size, count) for count in set(counts)] for size, counts in unmatched.items()]
        candidates = (tuple(sorted((base_point, *points))) for points in product(*points_by_probe))
        series = next((series for series in candidates if follows_a_law(series, degree)), (base_point,))
        for size, count in series:
            if size != base_size:
                unmatched[size].remove(count)
        matched.append(series)
    return matched
