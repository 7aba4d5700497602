"""A benchmark's memory, from a process of its own, and the check against `memory_limit`."""

from bench_runner.core import units
from bench_runner.core.columns import Figures
from bench_runner.memory.need import memory_needed
from bench_runner.protocol import Peak, Requests
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Status
from bench_runner.store.allocations import save_allocations


def measures_memory_first(subject: WorkerFactory) -> bool:
    """So that nothing is timed which breaks the limit, and that a whole job's memory costs only its first batch."""
    return subject.options.runs_model and (bool(subject.config.memory_limit) or subject.options.is_whole_job)


def measure_memory(subject: WorkerFactory) -> Figures:
    with subject.worker("memory") as worker:
        columns = columns_of(subject, worker.call(Requests.memory, subject.build))
    check_limit(subject, columns)
    return columns


def columns_of(subject: WorkerFactory, peak: Peak) -> Figures:
    if "allocations" in peak:
        save_allocations(subject.site.log, subject.benchmark, peak["allocations"])
    return peak["columns"]


def check_limit(subject: WorkerFactory, values: Figures) -> None:
    """Raises WorkerFailed. On the CPU, a track and a loader's workers share the device with the model."""
    if not (limit := subject.config.memory_limit):
        return
    peak, parts = values.get("peak_memory_bytes") or 0, dict(values.get("memory_parts") or {})
    if subject.site.kind.is_accelerator:
        whole = peak and memory_needed(values | {"device": subject.site.device})
        parts["the allocator's cache and the context"] = whole - peak
    else:
        parts["the track and its stems (see suite.track.stream=true)"] = values.get("track_memory_bytes") or 0
        parts["the loader's workers"] = values.get("loader_memory_bytes") or 0
    if (needed := sum(parts.values())) > limit:
        largest = sorted(filter(parts.get, parts), key=parts.__getitem__, reverse=True)[:3]
        where = f" The peak is at {values['peak_at']}." if values.get("peak_at") else ""
        raise WorkerFailed(
            Status.OOM,
            f"It needs {units.size(needed)}, and memory_limit is {units.size(limit)}: "
            f"{', '.join(f'{units.size(parts[name])} for {name}' for name in largest)}.{where}",
        )
