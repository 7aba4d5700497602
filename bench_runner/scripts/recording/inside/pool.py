"""Keeps a bounded number of a module's calls, of all its sizes."""

import math
from collections import defaultdict
from typing import NamedTuple

from torch import Tensor

from bench_runner.models.examples.outline import digest_of
from bench_runner.portable.shapes import size_of

_BANDS_AN_OCTAVE = 8
_FIRST_FEW = 4


class Seen(NamedTuple):
    digest: str
    size: int


class Calls(NamedTuple):
    """A run of calls, in order, and the tensors of those that were kept, by their digests."""

    seen: list[Seen]
    kept: dict[str, list[Tensor]]


class CallPool:
    """The calls of one form. Which are kept depends only on their values, so each run of a script keeps the same."""

    def __init__(self) -> None:
        self.calls = Calls([], {})
        self.nbytes = 0
        self.work = 0
        self._bands: dict[int, set[str]] = defaultdict(set)  # the kept calls, by their sizes
        self._extremes: dict[tuple[int, int], tuple[int, str]] = {}  # of the size, and of each axis
        self._first_few: Calls | None = None
        self._settled = self.calls

    def add(self, tensors: list[Tensor], options_digest: str = "") -> str:
        """Returns the call's digest."""
        digest = digest_of([tensors]) + options_digest
        size = size_of([x.shape for x in tensors])
        seen, kept = self.calls
        seen.append(Seen(digest, size))
        self.work += size
        if digest not in kept:
            kept[digest] = tensors
            self.nbytes += _bytes_of(tensors)
            self._bands[round(_BANDS_AN_OCTAVE * math.log2(size + 1))].add(digest)
            self._note_extremes([size, *(length for x in tensors for length in x.shape)], digest)
        if len(seen).bit_count() == 1:
            self._settled = Calls(list(seen), dict(kept))
        if len(seen) == _FIRST_FEW:
            self._first_few = self._settled
        return digest

    def _note_extremes(self, extents: list[int], digest: str) -> None:
        for place, extent in enumerate(extents):
            for sign in (1, -1):
                entry = (sign * extent, digest)
                self._extremes[place, sign] = min(entry, self._extremes.get((place, sign), entry))

    def drop_one(self) -> bool:
        """Drops a call of the commonest size, but no smallest or largest one. Returns whether there was one."""
        extremes = {digest for _, digest in self._extremes.values()}
        for band in sorted(self._bands.values(), key=len, reverse=True):
            digest = max(band - extremes, default=None)
            if digest:
                band.remove(digest)
                self.nbytes -= _bytes_of(self.calls.kept.pop(digest))
                return True
        return False

    def standing_for_run(self, is_training: bool, was_stopped: bool) -> Calls:
        """Returns the calls to take a sample of.

        How far a stopped script gets depends on the machine's load. So that its signature seldom does, only its first
        2**n calls count, and in training its first few. All count if a later one has a size beyond theirs.
        """
        sizes = _sizes(self.calls)
        if is_training and self._first_few and max(_sizes(self._first_few)) == max(sizes):
            return self._first_few
        if was_stopped and {min(sizes), max(sizes)} <= _sizes(self._settled):
            return self._settled
        return self.calls


def _bytes_of(tensors: list[Tensor]) -> int:
    return sum(x.nbytes for x in tensors)


def _sizes(calls: Calls) -> set[int]:
    return {call.size for call in calls.seen}
