"""Slow lines of the user's own, such as logging, preprocessing, or a model that is built in the loop."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from bench_runner.profiling.findings.causes.device import waits_for_device
from bench_runner.profiling.findings.causes.loader import is_in_loader
from bench_runner.profiling.findings.causes.ranks import is_collective
from bench_runner.profiling.findings.evidence import Frame, Sample
from bench_runner.profiling.findings.process import Process, brief, finding, quoted, slowest_line
from bench_runner.profiling.findings.source import spans
from bench_runner.profiling.profile import Finding, Phase

_LEAST_SHARE_OF_KNOWN_CHORE = 0.1
_LEAST_SHARE = 0.25
_LEAST_SHARE_OUTSIDE_LOOPS = 0.35  # Such a line may run just once, at the end of a short script.
_LEAST_TIME_S = 0.0005  # of one iteration. Beside a tiny model, any line has a large share.
_LEAST_INSTANCES = 3
_PART_OF_A_STEP = re.compile(
    r"torch\.(nn\.(functional|utils|modules\.module)|functional|optim|autograd|amp|distribut|_dynamo|_compile|utils\.data)"
    r"|importlib"
)
_PREPARES_DATA = re.compile(r"(numpy|scipy|pandas|sklearn|PIL|librosa)\.")
_BUILDS = re.compile(r"from_pretrained|load_state_dict|pipelines?\b|torch\.(jit|serialization)\..*load|torch\.load")
_CONSTRUCTS = re.compile(r"__init__|deepcopy|load")


@dataclass(frozen=True)
class _Chore:
    """A known kind of slow line. The pattern is sought in its code and in the name of the function that it calls."""

    pattern: str
    fix: str
    kind: str = "slow_line"
    can_be_in_forward: bool = True  # A model that waits may stand for a remote one, and its time is the model's.


_ELEMENT_READS = _Chore(
    r"\.(item|tolist)\(|(?<![\w.])(float|int)\(\w+\[",
    "Compute on the whole tensor, and read it once, with one `.item()` or `.tolist()`.",
    kind="element_reads",
)
_CHORES = (
    _Chore(r"\bsleep\(", "Remove the sleep, or wait in another thread.", can_be_in_forward=False),
    _Chore(
        r"torch\.save\(|serialization\.save|save_pretrained|save_file|save_checkpoint",
        "Save less often, such as every few minutes, or save a copy in a background thread.",
    ),
    _Chore(r"gc\.collect\(|empty_cache\(", "Remove this call from the loop: PyTorch reuses the memory that it frees."),
    _Chore(
        r"\bprint\(|logging\.|\blogger\.|wandb|mlflow|tensorboard|\.add_(scalar|histogram|image)|savefig|matplotlib",
        "Log less, and less often, such as every 100 steps.",
    ),
    _Chore(
        r"json\.dump|\.write(row|rows|lines|_text|_bytes)?\(|\.flush\(|fsync|to_csv|savetxt",
        "Write less often, in a binary format such as numpy.save's, or in a background thread.",
    ),
    _Chore(
        r"sklearn\.metrics|torchmetrics|\bevaluate\.",
        "Gather the predictions, and compute the metric once for each epoch.",
    ),
)
_MAKES_BATCHES = _Chore(
    "",
    "The loop waits for this data. Make it ahead of time, in a DataLoader with workers, or once and cache it.",
    kind="starved_loader",
)
_OTHER_WORK = _Chore(
    "",
    "If it prepares data, do that once, or in a DataLoader's workers. Otherwise run it less often, or vectorise it.",
)


def slow_lines(process: Process) -> Iterator[Finding]:
    loop = _MainLoop(process)
    groups: dict[Frame, list[Sample]] = {}
    building = []
    for sample in process.samples:
        if waits_for_device(process, sample) or is_collective(process, sample) or loop.is_librarys_overhead(sample):
            continue
        if sample.phase is Phase.OTHER and _builds_a_model(process, sample):
            building.append(sample)
        elif _is_users_own(process, sample):
            groups.setdefault(loop.statement(sample), []).append(sample)
    yield from _rebuilt_model(process, loop, building)
    for statement, samples in groups.items():
        yield from _slow_line(process, statement, samples)


class _MainLoop:
    """The functions and lines through which the script calls its modules."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._calls = {(entry.file, entry.line) for site in process.observed.sites for entry in site.stack}
        self._calls |= {(site.place.file, site.place.line) for site in process.observed.sites}
        self._library_calls = {
            (outer.file, outer.line)
            for site in process.observed.sites
            for inner, outer in pairwise(site.stack)
            if not inner.is_users
        }
        self._functions = {(file, process.sources[file].function(line)) for file, line in self._calls}

    def is_librarys_overhead(self, sample: Sample) -> bool:
        """Returns whether the time is that of a library that calls the modules, such as a trainer or a pipeline."""
        frame = sample.stack[0]
        return sample.callee is not None and (frame.file, frame.line) in self._library_calls

    def statement(self, sample: Sample) -> Frame:
        """Returns the main loop's statement that the sample belongs to. An inner loop counts as one statement."""
        if sample.phase is Phase.FORWARD:
            return sample.stack[0]
        sources = self._process.sources
        for frame in sample.stack:
            source = sources[frame.file]
            if (frame.file, source.function(frame.line)) not in self._functions:
                continue
            calls = [line for file, line in self._calls if file == frame.file]
            inner = [loop for loop in source.loops(frame.line) if not any(spans(loop, line) for line in calls)]
            return Frame(frame.file, min([frame.line, *(loop.lineno for loop in inner)]), "")
        return sample.stack[0]


def _is_users_own(process: Process, sample: Sample) -> bool:
    if _PART_OF_A_STEP.match(sample.callee or ""):
        return False
    if sample.phase is Phase.FORWARD:
        chore = _chore(process, sample)
        if chore is _OTHER_WORK:
            return bool(_PREPARES_DATA.match(sample.callee or ""))
        return chore.can_be_in_forward or all(frame.function != "forward" for frame in sample.stack)
    if sample.phase is Phase.LOADER:  # of a generator, say
        return not any(is_in_loader(sample, loader) for loader in process.observed.loaders)
    return sample.phase in (Phase.OTHER, Phase.TRANSFER)


def _chore(process: Process, sample: Sample) -> _Chore:
    if sample.phase is Phase.LOADER:
        return _MAKES_BATCHES
    frame = sample.stack[0]
    text = f"{process.code(frame)} {sample.callee or ''}"
    for chore in _CHORES:
        if re.search(chore.pattern, text):
            return chore
    loops = process.sources[frame.file].loops(frame.line)
    calls = [entry.line for site in process.observed.sites for entry in site.stack if entry.file == frame.file]
    is_in_inner_loop = bool(loops) and not any(spans(loops[-1], line) for line in calls)
    if is_in_inner_loop and re.search(_ELEMENT_READS.pattern, text):
        return _ELEMENT_READS
    return _OTHER_WORK


def _slow_line(process: Process, statement: Frame, samples: list[Sample]) -> Iterator[Finding]:
    time_s = sum(sample.time_s for sample in samples)
    slowest = slowest_line(samples)
    if slowest is None or time_s < _LEAST_TIME_S * _iterations(process):
        return
    frame, line_s = slowest
    longest = max((sample for sample in samples if sample.stack[0] == frame), key=lambda sample: sample.time_s)
    chore = _chore(process, longest)
    least_share = _LEAST_SHARE_OF_KNOWN_CHORE
    if not _is_in_a_loop(process, longest):
        least_share = _LEAST_SHARE_OUTSIDE_LOOPS
    elif chore in (_OTHER_WORK, _MAKES_BATCHES):
        least_share = _LEAST_SHARE
    share = process.share(time_s)
    if process.evidence.device_idle_share is not None:  # The device may work meanwhile.
        share = min(share, process.evidence.device_idle_share)
    if share < least_share:
        return
    what = quoted(process.code(frame))
    if line_s < 0.8 * time_s:
        what += ", with the lines around it,"
    what += f" takes {1000 * process.share(time_s) * process.step_s:.1f} ms a step"
    if chore is _ELEMENT_READS:
        what += ", reading a tensor element by element"
    elif longest.callee is not None:
        what += f", in {longest.callee}"
    if any((outer.file, outer.line) == (statement.file, statement.line) for outer in longest.stack[1:]):
        what += f" (called from {brief(statement)})"
    yield finding(chore.kind, frame, share, what=f"{what[0].upper()}{what[1:]}.", fix=chore.fix)


def _iterations(process: Process) -> float:
    """Returns the timed steps, or the calls of the most called line if a step has several, as in a rollout."""
    steps = process.evidence.timed_s / process.step_s
    calls = max((site.all_calls for site in process.observed.sites), default=0)
    return steps * max(1.0, calls / process.rank.steps)


def _is_in_a_loop(process: Process, sample: Sample) -> bool:
    return any(process.sources[frame.file].loops(frame.line) for frame in sample.stack)


def _builds_a_model(process: Process, sample: Sample) -> bool:
    callee = sample.callee or ""
    if any(site.instances >= _LEAST_INSTANCES for site in process.observed.sites):
        is_in_constructor = any(frame.function.endswith("__init__") for frame in sample.stack)
        if is_in_constructor or _BUILDS.search(callee) or _CONSTRUCTS.search(callee):
            return True
    # `torch.load` may read data, so it counts only beside a `load_state_dict`.
    frame = sample.stack[0]
    nearby = " ".join(process.sources[frame.file].code(frame.line + offset) for offset in range(3))
    return bool(_BUILDS.search(callee) and re.search(r"load_state_dict|from_pretrained", nearby))


def _rebuilt_model(process: Process, loop: _MainLoop, samples: list[Sample]) -> Iterator[Finding]:
    samples = [sample for sample in samples if _is_in_a_loop(process, sample)]
    share = process.sampled_share(samples)
    if share < _LEAST_SHARE_OF_KNOWN_CHORE:
        return
    times: dict[Frame, float] = {}
    for sample in samples:
        statement = loop.statement(sample)
        times[statement] = times.get(statement, 0.0) + sample.time_s
    place = max(times, key=times.__getitem__)
    what = "A model's weights are loaded again inside the loop."
    rebuilt = max(process.observed.sites, key=lambda site: site.instances, default=None)
    if rebuilt is not None and rebuilt.instances >= _LEAST_INSTANCES:
        what = f"{rebuilt.name} is built again inside the loop ({rebuilt.instances} times)."
    fix = "Build and load the model once, before the loop."
    yield finding("model_rebuilt", place, share, what=what, fix=fix)
