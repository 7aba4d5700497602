"""A loop that waits for its DataLoader."""

import math
from collections.abc import Iterator

from bench_runner.core.units import counted
from bench_runner.profiling.findings.evidence import Frame, Sample
from bench_runner.profiling.findings.observed import Loader
from bench_runner.profiling.findings.process import Process, brief, finding, quoted, slowest_line
from bench_runner.profiling.profile import Finding, Phase
from bench_runner.scripts.place import Place

_LEAST_SHARE = 0.2
_LEAST_SHARE_OF_PLAIN_LOADER = 0.35  # with none of the user's code, such as one of a TensorDataset
_LEAST_STEP_WAIT_S = 0.001  # Below that, a worker's own overhead is as large.
_COMPUTING = 0.25  # A batch that keeps a core busy for less of its time waits for a disk, a network or a timer.
_MOST_WORKERS = 16


def starved_loaders(process: Process) -> Iterator[Finding]:
    for loader in process.observed.loaders:
        share = process.share(loader.wait_s)
        if process.evidence.device_idle_share is not None:  # The host may wait while the device works off its queue.
            share = min(share, process.evidence.device_idle_share)
        if share < _LEAST_SHARE or loader.wait_s < _LEAST_STEP_WAIT_S * loader.batches:
            continue
        restart_s = _restart_s(process, loader)
        slow_line = _slow_line(process, loader)
        if restart_s > loader.wait_s / 2:
            yield _restarts(loader, min(share, process.share(restart_s)))
        elif slow_line is not None or share >= _LEAST_SHARE_OF_PLAIN_LOADER:
            yield _starved(process, loader, share, slow_line)


def _restart_s(process: Process, loader: Loader) -> float:
    """Returns the wait for epochs' first batches, less the time that making those batches takes anyway."""
    if not loader.workers or loader.restarts < 2 or (loader.is_persistent and loader.instances == 1):
        return 0.0
    batches = sum(other.batches for other in process.observed.loaders if other.workers)
    # One worker of each loader is sampled.
    batch_s = loader.workers * sum(sample.time_s for sample in process.evidence.worker_samples) / batches
    later_wait_s = (loader.wait_s - loader.restart_wait_s) / max(1, loader.batches - loader.restarts)
    return loader.restart_wait_s - loader.restarts * max(batch_s, later_wait_s)


def _restarts(loader: Loader, share: float) -> Finding:
    fix = "Pass persistent_workers=True."
    if loader.instances > 1:
        fix = "Make the DataLoader once, before the loop, with persistent_workers=True."
    what = f"The loader starts its workers anew for each epoch ({loader.restarts} times), and the loop waits for them."
    return finding("loader_restarts", loader.place, share, what=what, fix=fix)


def _slow_line(process: Process, loader: Loader) -> Frame | None:
    """Returns the slowest line of the data set or the collate function, if the user's code takes most of their time."""
    samples: list[Sample] = process.evidence.worker_samples
    if not loader.workers:
        samples = [sample for sample in process.samples if is_in_loader(sample, loader)]
    # A worker's stack still has the frames of the loop that forked it.
    loops = {(loop.file, loop.line) for other in process.observed.loaders for loop in other.loops}
    users = [sample for sample in samples if sample.stack and (sample.stack[0].file, sample.stack[0].line) not in loops]
    slowest = slowest_line(users)
    if slowest is None or sum(sample.time_s for sample in users) < sum(sample.time_s for sample in samples) / 2:
        return None
    return slowest[0]


def is_in_loader(sample: Sample, loader: Loader) -> bool:
    return sample.phase is Phase.LOADER and any(Place(frame.file, frame.line) in loader.loops for frame in sample.stack)


def _starved(process: Process, loader: Loader, share: float, slow_line: Frame | None) -> Finding:
    cores = process.observed.cores // process.observed.local_ranks
    wanted = _workers_to_keep_up(process, loader)
    if loader.workers:
        is_computing = loader.busy_cores >= _COMPUTING * min(loader.workers, max(cores, 1))
        what = f"The loop waits for the DataLoader, whose num_workers={loader.workers} cannot keep up."
    else:
        is_computing = loader.cpu_s >= _COMPUTING * loader.wait_s
        what = "The loop waits for the DataLoader, which has no workers."
    if is_computing:
        wanted = min(wanted, cores)
    if slow_line is not None:
        what += f" Its slowest line is {quoted(process.code(slow_line))} ({brief(slow_line)})."
    cheaper = "by caching the work, or by doing it for a whole batch at a time"
    if wanted > max(loader.workers, is_computing):
        fix = f"Pass num_workers={wanted}"
        if not loader.is_persistent:
            fix += " and persistent_workers=True"
        return finding("starved_loader", loader.place, share, what=what, fix=f"{fix}. Or make it cheaper, {cheaper}.")
    fix = f"More workers would not help, on {counted(process.observed.cores, 'core')}. Make loading cheaper, {cheaper}."
    return finding("starved_loader", slow_line or loader.place, share, what=what, fix=fix)


def _workers_to_keep_up(process: Process, loader: Loader) -> int:
    rest_s = max(process.evidence.timed_s - loader.wait_s, loader.wait_s / _MOST_WORKERS)
    work_s = loader.wait_s
    if loader.workers:
        work_s = loader.workers * process.evidence.timed_s
    return min(max(2, math.ceil(work_s / rest_s)), max(_MOST_WORKERS, process.observed.cores))
