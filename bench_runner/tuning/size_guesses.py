"""Predicts a candidate's largest size from the probes that it has had, so that the search can go straight there."""

from bench_runner.memory.extrapolation import Scaling, predict
from bench_runner.memory.largest_size import largest_that_fits
from bench_runner.memory.need import device_memory, memory_needed
from bench_runner.memory.stored_probes import allocations_in
from bench_runner.status import Status
from bench_runner.store.store import Store
from bench_runner.tuning.advice import first_input_shape
from bench_runner.tuning.candidates import Candidate
from bench_runner.tuning.options import Search

_PROBES = 3


def guess_largest(
    store: Store, search: Search, limit_bytes: int, counts_process: bool, candidate: Candidate
) -> int | None:
    rows = {size: row for size, row in sorted(candidate.probes.items()) if row["status"] == Status.OK}
    probes = {float(size): saved for size in list(rows)[-_PROBES:] if (saved := allocations_in(store, rows[size]))}
    if len(probes) < _PROBES:
        return None
    top = rows[own := max(rows)]
    is_image = search.key == "chunk_size" and len(first_input_shape(top)) > 3
    axis, peak = Scaling(probes, own, 1 + is_image, search.key == "chunk_size"), top["peak_memory_bytes"]
    cache = (top["reserved_memory_bytes"] or peak) / max(1, peak)
    held = memory_needed(top) if counts_process else device_memory(top)

    def fits(size: int) -> bool:
        predicted = predict(probes[own], [axis.factors(size)]).bytes
        return bool(held + (predicted - peak) * cache <= limit_bytes)

    return largest_that_fits(fits, own, search.least, search.most)
