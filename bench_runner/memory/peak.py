"""Measures a benchmark's memory in a process of its own, and checks it against `memory_limit`."""

from bench_runner.core import units
from bench_runner.core.columns import Figures
from bench_runner.core.row import Row
from bench_runner.memory.need import card_memory
from bench_runner.protocol import Peak, Requests
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Status
from bench_runner.store.allocations import save_allocations

_PARTS_NAMED = 3  # in the error


def measures_memory_first(factory: WorkerFactory) -> bool:
    """Whether memory gets its own process before the timing.

    Then nothing is timed that breaks the limit, and a whole job's memory costs only its first batch.
    """
    return factory.options.runs_model and (bool(factory.config.memory_limit) or factory.options.is_whole_job)


def measure_memory(factory: WorkerFactory) -> Figures:
    """Returns the columns on memory. Raises WorkerFailed beyond `memory_limit`."""
    with factory.worker("memory") as worker:
        columns = columns_of(factory, worker.call(Requests.memory, factory.build))
    check_limit(factory, columns)
    return columns


def columns_of(factory: WorkerFactory, peak: Peak) -> Figures:
    """Returns the columns of a worker's report, and saves its allocations if it has any."""
    if "allocations" in peak:
        save_allocations(factory.context.log, factory.benchmark, peak["allocations"])
    return peak["columns"]


def check_limit(factory: WorkerFactory, columns: Row | Figures) -> None:
    """Raises WorkerFailed if the device needs more than `memory_limit`."""
    limit_bytes = factory.config.memory_limit
    if not limit_bytes:
        return
    parts = _parts_on_device(columns, factory.context.kind.is_accelerator)
    needed_bytes = sum(parts.values())
    if needed_bytes <= limit_bytes:
        return
    largest = sorted((name for name in parts if parts[name]), key=lambda name: -parts[name])[:_PARTS_NAMED]
    uses = ", ".join(f"{units.size(parts[name])} for {name}" for name in largest)
    message = f"It needs {units.size(needed_bytes)}, and memory_limit is {units.size(limit_bytes)}: {uses}."
    if columns.get("peak_at"):
        message += f" The peak is at {columns['peak_at']}."
    raise WorkerFailed(Status.OOM, message)


def _parts_on_device(columns: Row | Figures, is_accelerator: bool) -> dict[str, int]:
    """Returns the bytes of each thing that counts against the limit, by its name in the error."""
    parts = dict(columns.get("memory_parts") or {})
    peak_bytes = columns.get("peak_memory_bytes")
    if not is_accelerator:  # A track and a loader's workers share the CPU's memory with the model.
        parts["the track and its stems (see suite.track.stream=true)"] = columns.get("track_memory_bytes") or 0
        parts["the loader's workers"] = columns.get("loader_memory_bytes") or 0
    elif peak_bytes:
        parts["the allocator's cache and the context"] = card_memory(columns) - peak_bytes
    return parts
