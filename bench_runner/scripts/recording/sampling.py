"""Takes the sample of a module's calls that stands for its whole run."""

from bisect import bisect_left
from collections import defaultdict

from bench_runner.benchmarks.real_calls.sample import PendingCall, RealCall, RealCalls, sample_of
from bench_runner.models.sources.script.calls import BatchAxes, items_in
from bench_runner.scripts.recording.inside.pool import Calls


def sample_of_run(calls: Calls, axes: BatchAxes | None) -> RealCalls:
    """Returns the calls, or a sample in which each size has its share. They keep the script's order."""
    kept = {digest: RealCall(tuple(tensors), items_in(tensors, axes)) for digest, tensors in calls.kept.items()}
    pending = {digest: PendingCall.of(call) for digest, call in kept.items()}
    sample = sample_of([pending[digest] for digest in _stand_ins(calls)])
    first_turns = {seen.digest: turn for turn, seen in reversed(list(enumerate(calls.seen)))}
    turns = {id(kept[digest].tensors): turn for digest, turn in first_turns.items() if digest in kept}
    sample.calls.sort(key=lambda call: turns[id(call.tensors)])
    return sample


def _stand_ins(calls: Calls) -> list[str]:
    """Returns a kept call for each one that was seen: itself, or one of the nearest size.

    They are sorted, so that the order in which threads made them changes nothing.
    """
    seen = sorted(calls.seen)
    if all(call.digest in calls.kept for call in seen):
        return [call.digest for call in seen]
    kept_by_size: dict[int, list[str]] = defaultdict(list)
    for call in dict.fromkeys(seen):
        if call.digest in calls.kept:
            kept_by_size[call.size].append(call.digest)
    sizes = sorted(kept_by_size)
    counts: dict[int, int] = defaultdict(int)
    for call in seen:
        counts[_nearest(sizes, call.size)] += 1
    stand_ins = []
    for size in sizes:
        digests = kept_by_size[size]
        stand_ins += [digests[turn * len(digests) // counts[size]] for turn in range(counts[size])]
    return stand_ins


def _nearest(sizes: list[int], size: int) -> int:
    place = bisect_left(sizes, size)
    return min(sizes[max(0, place - 1) : place + 1], key=lambda other: abs(other - size))
