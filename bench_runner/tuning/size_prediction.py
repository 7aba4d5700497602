"""Predicts a candidate's largest size from the probes that it has had, so that the search can go straight there."""

from bench_runner.memory.extrapolation import Scaling, predict
from bench_runner.memory.largest_size import largest_that_fits
from bench_runner.memory.need import device_memory, memory_needed
from bench_runner.memory.probe_cache import ProbeCache
from bench_runner.protocol import Allocations
from bench_runner.status import Status
from bench_runner.tuning.advice import first_input_shape
from bench_runner.tuning.candidates import Candidate
from bench_runner.tuning.limits import MemoryBound
from bench_runner.tuning.sizing import SizeRange

_PROBES_NEEDED = 3


def predict_largest(candidate: Candidate, sizes: SizeRange, memory: MemoryBound, cache: ProbeCache) -> int | None:
    """Returns the largest size that is predicted to fit, or None until three probes have left their allocations."""
    ok_sizes = sorted(size for size, row in candidate.probes.items() if row["status"] == Status.OK)
    allocations_by_size: dict[float, Allocations] = {}
    for size in ok_sizes[-_PROBES_NEEDED:]:
        allocations = cache.allocations_of(candidate.probes[size])
        if allocations:
            allocations_by_size[float(size)] = allocations
    if len(allocations_by_size) < _PROBES_NEEDED:
        return None

    base_size = ok_sizes[-1]
    base_row = candidate.probes[base_size]
    is_chunk = sizes.key == "chunk_size"
    is_image_side = is_chunk and len(first_input_shape(base_row)) > 3
    scaling = Scaling(allocations_by_size, base_size, degree=2 if is_image_side else 1, is_chunk=is_chunk)
    peak_bytes = base_row["peak_memory_bytes"]
    assert peak_bytes is not None  # A row with allocations has their peak.
    reserved_per_byte = (base_row["reserved_memory_bytes"] or peak_bytes) / max(1, peak_bytes)
    needed_bytes = memory_needed(base_row) if memory.counts_process else device_memory(base_row)

    def fits(size: int) -> bool:
        predicted_bytes = predict(allocations_by_size[base_size], [scaling.factors(size)]).bytes
        return needed_bytes + (predicted_bytes - peak_bytes) * reserved_per_byte <= memory.limit_bytes

    return largest_that_fits(fits, base_size, sizes.least, sizes.most)
