"""A rank that the others wait for."""

import re
import statistics
from collections import defaultdict

from bench_runner.profiling.findings.causes.device import waits_for_device
from bench_runner.profiling.findings.evidence import Frame, Sample
from bench_runner.profiling.findings.process import Process, finding, quoted
from bench_runner.profiling.profile import Finding, Phase

_LEAST_SHARE = 0.15
_LEAST_SHARE_OF_A_MODEL = 0.3  # Two cores may differ in speed, and ranks that share cores wait for each other.
_COLLECTIVES = re.compile(r"torch\.distributed|torch\.nn\.parallel|all_reduce|all_gather|barrier|broadcast|\.wait\(")


def straggler(processes: list[Process]) -> Finding | None:
    """Returns the finding about a rank whose own work takes much longer than that of the others."""
    if len(processes) < 2:
        return None
    work = {process: _work_by_line(process) for process in processes}
    slowest = max(processes, key=lambda process: sum(work[process].values()))
    others = [work[process] for process in processes if process is not slowest]
    extra = {key: share - statistics.median(other[key] for other in others) for key, share in work[slowest].items()}
    share = sum(work[slowest].values()) - statistics.median(sum(other.values()) for other in others)
    if share < _LEAST_SHARE:
        return None
    frame, phase = max(extra, key=extra.__getitem__)
    is_shared_work = extra[frame, phase] < work[slowest][frame, phase] / 2
    if extra[frame, phase] < share / 3 or (is_shared_work and share < _LEAST_SHARE_OF_A_MODEL):
        return None
    extra_ms = 1000 * share * slowest.step_s
    what = (
        f"The other ranks wait for rank {slowest.rank.rank}, which takes {extra_ms:.1f} ms a step longer, "
        f"mostly in {quoted(slowest.code(frame))} ({phase})."
    )
    fix = "Give every rank the same work: do what only this rank does less often, or in the background."
    if phase is not Phase.OTHER:
        fix = "Give every rank the same work: shards and batches of equal size and length, and equally fast hardware."
    return finding("straggler", frame, share, what=what, fix=fix)


def _work_by_line(process: Process) -> dict[tuple[Frame, Phase], float]:
    shares: dict[tuple[Frame, Phase], float] = defaultdict(float)
    for sample in process.samples:
        if not _may_wait_for_ranks(process, sample):
            shares[sample.stack[0], sample.phase] += process.share(sample.time_s)
    return shares


def _may_wait_for_ranks(process: Process, sample: Sample) -> bool:
    if sample.phase is Phase.BACKWARD or waits_for_device(process, sample):
        return True
    if sample.phase is Phase.FORWARD and process.is_calling_a_module(sample.stack[0]):
        return True  # DistributedDataParallel sends the buffers here.
    return is_collective(process, sample)


def is_collective(process: Process, sample: Sample) -> bool:
    """Returns whether the sample is of a call in which the ranks wait for each other."""
    if len(process.profile.ranks) < 2:
        return False
    return bool(_COLLECTIVES.search(f"{sample.callee} {process.code(sample.stack[0])}"))
