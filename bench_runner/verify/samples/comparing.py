"""Compares the recorded samples of two loaders, and says where and how they first differ."""

import base64
import math
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from bench_runner.protocol import PartFingerprint, RecordedEpoch, RecordedSample

_EPOCHS = ("first", "second")


class Kind(Enum):
    """What differs between two loaders."""

    VALUES = auto()
    ORDER = auto()
    COUNT = auto()
    REPEATS = auto()  # One gives each of the other's samples several times.
    STALE = auto()  # One repeats its first epoch, where the other has new values.
    BATCHES = auto()  # The same samples are grouped in another way.


@dataclass(frozen=True)
class Comparison:
    """How a loader's samples lie to a reference's."""

    error: float = 0.0  # the largest relative error of a sample's part, up to the first that differs
    kind: Kind | None = None  # None if they agree
    problem: str = ""


def compare(candidate: Sequence[RecordedEpoch], reference: Sequence[RecordedEpoch], tolerance: float) -> Comparison:
    """Holds each float part of each sample to the tolerance. All else must be equal."""
    error = 0.0
    for name, actual, expected in zip(_EPOCHS, candidate, reference, strict=True):
        compared = _compare_epoch(actual, expected, f"the {name} epoch", tolerance)
        if compared.kind is Kind.VALUES and name == "second" and _is_stale(candidate) and not _is_stale(reference):
            hint = "It repeats its first epoch, where new values are expected. Does a cache hold augmented samples?"
            return Comparison(compared.error, Kind.STALE, f"{compared.problem} {hint}")
        if compared.kind:
            return compared
        error = max(error, compared.error)
    return Comparison(error)


def _compare_epoch(actual: RecordedEpoch, expected: RecordedEpoch, epoch: str, tolerance: float) -> Comparison:
    worst = 0.0
    first_difference = None
    is_reordered = _is_reordered(actual, expected)
    for sample, expected_sample in zip(actual["samples"], expected["samples"], strict=False):
        if sample["position"] != expected_sample["position"]:  # the ends of two epochs that differ in length
            break
        error, how = _difference(sample, expected_sample)
        worst = max(worst, error)
        if error > tolerance or (error and is_reordered):
            first_difference = f"{_name_of(expected_sample, epoch)} differs"
            if math.isfinite(error) and not is_reordered:
                how += f", and the tolerance is {tolerance:.2g}"
            if not is_reordered:
                first_difference += f": {how}"
            break

    counts = _differing_counts(actual, expected)
    if counts:
        first_difference = first_difference or _first_unmatched(actual, expected, epoch)
        repeats = _repeats(actual, expected)
        kind = Kind.REPEATS if repeats else Kind.COUNT
        return Comparison(worst, kind, f"{first_difference}. {counts} {repeats}".strip())
    if first_difference and is_reordered:
        return Comparison(worst, Kind.ORDER, f"{first_difference}. The same samples come in another order.")
    if first_difference:
        repeats = _repeats(actual, expected)
        return Comparison(worst, Kind.REPEATS if repeats else Kind.VALUES, f"{first_difference}. {repeats}".strip())
    position = 0
    for size, expected_size in zip(actual["batch_sizes"], expected["batch_sizes"], strict=False):
        if size != expected_size:
            problem = f"The batch that starts at sample {position} of {epoch} holds {size}, not {expected_size}."
            return Comparison(worst, Kind.BATCHES, problem)
        position += size
    return Comparison(worst)


def _name_of(sample: RecordedSample, epoch: str) -> str:
    name = f"Sample {sample['position']} of {epoch}"
    if sample["index"] is None:
        return name
    return f"{name} (index {sample['index']} of the data set)"


def _difference(sample: RecordedSample, expected: RecordedSample) -> tuple[float, str]:
    """Returns the relative error of the part that differs most, and words for it. Parts match by name, or in order."""
    parts = sample["parts"]
    expected_parts = expected["parts"]
    if parts == expected_parts:
        return 0.0, ""
    if len(parts) != len(expected_parts):
        return math.inf, f"it has {len(parts)} parts, not {len(expected_parts)}"
    by_name = {part["name"]: part for part in parts}
    if by_name.keys() == {part["name"] for part in expected_parts}:
        parts = [by_name[part["name"]] for part in expected_parts]
    return max(map(_part_difference, parts, expected_parts), key=lambda difference: difference[0])


def _part_difference(part: PartFingerprint, expected: PartFingerprint) -> tuple[float, str]:
    subject = f"its part {expected['name']}"
    if part["form"] != expected["form"]:
        return math.inf, f"{subject} holds {part['form']}, not {expected['form']}"
    if part["digest"] == expected["digest"]:
        return 0.0, ""
    if "sketch" not in expected:
        return math.inf, f"{subject} has other values"
    distance = math.dist(_sketch_of(part), _sketch_of(expected))
    error = distance / (expected["norm"] or part["norm"] or 1)
    if not math.isfinite(error):
        return math.inf, f"{subject} has other values"
    return error, f"{subject} has a relative error of {error:.2g}"


def _sketch_of(part: PartFingerprint) -> Sequence[float]:
    return array("f", base64.b64decode(part["sketch"]))


def _length(epoch: RecordedEpoch) -> int | None:
    if epoch["is_whole"]:
        return len(epoch["samples"])
    return epoch["length"]


def _differing_counts(actual: RecordedEpoch, expected: RecordedEpoch) -> str | None:
    """Returns a sentence on the two epochs' lengths, if they are known to differ."""
    length = _length(actual)
    expected_length = _length(expected)
    if length is None:
        seen = len(actual["samples"])
        if expected_length is not None and expected_length <= seen:
            return f"The epoch has over {seen:,} samples, not {expected_length:,}."
    elif expected_length is None:
        seen = len(expected["samples"])
        if length <= seen:
            return f"The epoch has {length:,} samples, not over {seen:,}."
    elif length != expected_length:
        return f"The epoch has {length:,} samples, not {expected_length:,}."
    return None


def _first_unmatched(actual: RecordedEpoch, expected: RecordedEpoch, epoch: str) -> str:
    """Names the first sample that only the longer of two epochs has."""
    length = _length(actual) or math.inf
    expected_length = _length(expected) or math.inf
    if not actual["samples"]:
        return f"Sample 0 of {epoch} is missing"
    if length < expected_length:
        return f"Sample {length} of {epoch} is missing"
    return f"Sample {_length(expected)} of {epoch} is one too many"


def _tally(epoch: RecordedEpoch) -> Counter[tuple[str, ...]]:
    """Returns how often each sample occurs, bit for bit."""
    return Counter(tuple(sorted(part["digest"] for part in sample["parts"])) for sample in epoch["samples"])


def _is_reordered(actual: RecordedEpoch, expected: RecordedEpoch) -> bool:
    return _tally(actual) == _tally(expected)


def _is_stale(epochs: Sequence[RecordedEpoch]) -> bool:
    first, second = epochs
    return _tally(first) == _tally(second)


def _repeats(actual: RecordedEpoch, expected: RecordedEpoch) -> str:
    """Returns a sentence if one side gives a stream several times over, and else nothing."""
    for subject, more, fewer in (("It", actual, expected), ("The first value", expected, actual)):
        times = _times_over(more, fewer)
        if times > 1:
            return (
                f"{subject} repeats the data {times} times over, as workers do that each go through a whole iterable "
                "data set. Shard it by torch.utils.data.get_worker_info()."
            )
    return ""


def _times_over(more: RecordedEpoch, fewer: RecordedEpoch) -> int:
    """Returns how many times a stream gives what another does, or 1 if it does not repeat that."""
    if more["length"] is not None or not (more["samples"] and fewer["samples"]):
        return 1
    tally = _tally(more)
    other_tally = _tally(fewer)
    if tally.keys() <= other_tally.keys():
        times = sorted(count // other_tally[sample] for sample, count in tally.items())
        return max(1, times[len(times) // 2])
    # Copies that are augmented at random show only in their number.
    times_over, rest = divmod(len(more["samples"]), len(fewer["samples"]))
    if more["is_whole"] and fewer["is_whole"] and not rest and times_over == more["workers"] / fewer["workers"]:
        return times_over
    return 1
