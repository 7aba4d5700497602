"""Reads and copies that make the host wait for a GPU, which then runs out of work."""

import re
from collections.abc import Iterator

from bench_runner.profiling.findings.evidence import Sample
from bench_runner.profiling.findings.process import Process, brief, finding, quoted, slowest_line
from bench_runner.profiling.profile import Finding, Phase

_LEAST_SHARE = 0.1
_READS = re.compile(r"\.(item|cpu|tolist|numpy|synchronize)\(|(?<![\w.])(float|int|bool|print)\(|\.to\(.cpu.")
_COPIES = re.compile(r"\.(to|cuda|copy_)\(|tensor\(.*device=")
_WAITING_CALLEES = re.compile(r"torch\._tensor|torch\.cuda\..*synchronize|Tensor\.(item|cpu|tolist|to|cuda)\b")


def waits_for_device(process: Process, sample: Sample) -> bool:
    """Returns whether the sample's time is spent in a read or a copy, on a GPU."""
    if not process.is_on_gpu or sample.phase in (Phase.LOADER, Phase.BACKWARD):
        return False
    if sample.phase is Phase.TRANSFER:
        return True
    if sample.callee is not None:
        return bool(_WAITING_CALLEES.search(sample.callee))
    code = process.code(sample.stack[0])
    return bool(_READS.search(code) or _COPIES.search(code))


def device_waits(process: Process) -> Iterator[Finding]:
    samples = [sample for sample in process.samples if waits_for_device(process, sample)]
    slowest = slowest_line(samples)
    if slowest is None:
        return
    # The wait is mostly the device's work. Without it, the host's other work could hide behind that.
    idle_share = (process.evidence.device_idle_share or 0.0) - process.phase_share(Phase.LOADER)
    share = min(process.sampled_share(samples), idle_share)
    if share < _LEAST_SHARE:
        return
    frame, _ = slowest
    code = process.code(frame)
    what = f"{quoted(code)} makes the host wait for the device, which is idle for {idle_share:.0%} of the time."
    second = slowest_line(sample for sample in samples if sample.stack[0] != frame)
    if second is not None and process.share(second[1]) >= _LEAST_SHARE / 5:
        what += f" So does {brief(second[0])}."
    if _READS.search(code) or not _COPIES.search(code):
        fix = "Keep the value on the device, as in `total += loss.detach()`, and read it only every so many steps."
        yield finding("device_wait", frame, share, what=what, fix=fix)
    else:
        yield finding("blocking_copy", frame, share, what=what, fix=_fix_of_copy(process, code))


def _fix_of_copy(process: Process, code: str) -> str:
    loaders = process.observed.loaders
    unpinned = [loader for loader in loaders if not loader.pins_memory]
    steps = []
    if unpinned:
        steps.append(f"pass pin_memory=True to the DataLoader ({brief(unpinned[0].place)})")
    elif not loaders:
        steps.append("keep the source in pinned memory")
    if "non_blocking=True" not in code:
        steps.append("copy with non_blocking=True")
    if not steps:
        return "Copy less, or make the tensor on the device once, before the loop."
    return f"Make the tensor on the device, or {' and '.join(steps)}."
