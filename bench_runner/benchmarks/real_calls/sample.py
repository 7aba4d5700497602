"""Real calls as flat tensors, and the bounded sample of a source's calls that stands for all of them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import cycle

from bench_runner.backends.workload import Inputs
from bench_runner.core.limits import MAX_REPLAYED_BYTES, MAX_REPLAYED_CALLS, MAX_REPLAYED_ITEMS
from bench_runner.core.spreading import spread
from bench_runner.models.examples.outline import digest_of
from bench_runner.portable.arguments import CallForm
from bench_runner.portable.shapes import size_of

_PILOT_CALLS = 8  # that show how many fit within the limits


@dataclass(frozen=True)
class RealCall:
    """One call, on the host."""

    tensors: Inputs
    items: int
    form: CallForm | None = None  # None if the model takes the tensors as they are
    preparation_s: float = 0.0  # in the tokenizer or processor
    audio_s: float = 0.0
    is_timed: bool = True  # If not, it only marks an end of the sizes, and would weigh too much in a sample.
    references: tuple[str | None, ...] = ()  # each item's true text

    @property
    def size(self) -> int:
        return size_of([x.shape for x in self.tensors])

    @cached_property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.tensors)

    @cached_property
    def digest(self) -> str:
        return digest_of([self.tensors])


@dataclass
class RealCalls:
    """The calls of one source, in their order. They all have one form."""

    calls: list[RealCall]
    spare: list[RealCall] = field(default_factory=list)  # to check and calibrate on, such as views of the one picture
    warnings: list[str] = field(default_factory=list)
    source_files: dict[str, str] = field(default_factory=dict)  # the user's modules that making them imported
    digest: str | None = None  # of the values that the user's code gave
    is_shuffled: bool = False  # Then any first few of the calls are a fair sample.

    @property
    def form(self) -> CallForm | None:
        return self.calls[0].form

    @property
    def timed(self) -> list[RealCall]:
        return [call for call in self.calls if call.is_timed]

    @property
    def typical(self) -> RealCall:
        """The call that `Workload.example` is, which programs are traced on."""
        return sorted(self.calls, key=lambda call: call.size)[(len(self.calls) - 1) // 2]


@dataclass(frozen=True)
class PendingCall:
    """A call that is read and prepared only if the sample takes it."""

    load: Callable[[], RealCall]
    extents: tuple[float, ...]  # The first goes with its cost. The sample also takes the least and most of each.

    @classmethod
    def of(cls, call: RealCall) -> "PendingCall":
        return cls(lambda: call, (call.size, *(size for x in call.tensors for size in x.shape)))


def sample_of(pending: Sequence[PendingCall]) -> RealCalls:
    """Returns all the calls or, beyond the limits, a sample that is spread evenly over their sizes."""
    ranked = sorted(range(len(pending)), key=lambda index: pending[index].extents[0])
    load = cache(lambda index: pending[index].load())
    pilot = [load(index) for index in _middles(ranked, _PILOT_CALLS)]
    affordable = max(1, int(len(pilot) / _share_of_limits(pilot)))
    taken: dict[int, RealCall] = {}
    for index in spread(_middles(ranked, affordable)):
        taken[index] = load(index)
        if _share_of_limits(taken.values()) >= 1:
            break
    warnings = []
    if len(taken) < len(pending):
        warnings.append(f"A pass is a sample of {len(taken):,} of the {len(pending):,} calls, spread over their sizes.")
    for index in _extremes(pending) - taken.keys():
        taken[index] = replace(load(index), is_timed=False)
    return RealCalls([taken[index] for index in sorted(taken)], warnings=warnings)


def _middles(ranked: list[int], count: int) -> list[int]:
    """Returns the middle one of each of that many equal parts, or all if there are no more."""
    if len(ranked) <= count:
        return ranked
    return [ranked[int((part + 0.5) * len(ranked) / count)] for part in range(count)]


def _share_of_limits(calls: Collection[RealCall]) -> float:
    """Returns how much these calls take of the limit that they come nearest to."""
    items = sum(call.items for call in calls)
    nbytes = sum(call.nbytes for call in calls)
    return max(len(calls) / MAX_REPLAYED_CALLS, items / MAX_REPLAYED_ITEMS, nbytes / MAX_REPLAYED_BYTES)


def _extremes(pending: Sequence[PendingCall]) -> set[int]:
    extremes = set()
    for values in zip(*(call.extents for call in pending), strict=True):
        if min(values) < max(values):
            extremes |= {values.index(min(values)), values.index(max(values))}
    return extremes


def requests_of(count: int, batch_sizes: Sequence[int]) -> Iterator[list[int]]:
    """Yields the indices of each request's items. The last request has what is left.

    Items are repeated only if they do not fill the first request.
    """
    if count < batch_sizes[0]:
        yield [index % count for index in range(batch_sizes[0])]
        return
    start = 0
    for size in cycle(batch_sizes):
        if start >= count:
            return
        yield list(range(start, min(count, start + size)))
        start += size
