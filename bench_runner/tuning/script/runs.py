"""Runs a script with and without its export in turn, in the order ABBA, so that a drifting machine favours neither."""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from bench_runner.core import units
from bench_runner.portable.call_counts import total
from bench_runner.run.listener import Listener
from bench_runner.scripts.command import ScriptCommand
from bench_runner.scripts.running import Ending, RunOptions, ScriptError, ScriptRun, run_script
from bench_runner.tuning.script.claim import Pair, ScriptClaim, TimedRun, ratio_of
from bench_runner.tuning.script.outputs import Files, compare_generated, compare_outputs

MOST_PAIRS = 6
LEAST_PAIRS = 2
_ENOUGH_PAIRS = 4  # unless their interval is wider than this:
_NARROW = 1.15
_AGREEING = 1.1  # Pairs that differ by more make no claim, so enough are taken even after their time.
_AGENT = "bench_runner.tuning.script.stopwatch:Stopwatch"
_SEED = 0  # so that a script that draws at random, as Demucs does, gives the same results each time
_SLOWEST = 3  # times the first run's time, after which a later one is given up
_LOADING_S = 300  # for an export that compiles
_PRINTED = "standard output"


class ExportFails(ScriptError):
    """The script runs without the export, and not with it."""


@dataclass(frozen=True, kw_only=True)
class RunLimits:
    seconds: float  # of a run, from its first call
    startup_s: float  # until that call
    total_s: float  # of all pairs, if the fewest fit in it


def measure_script(command: ScriptCommand, run_py: Path, limits: RunLimits, listener: Listener) -> ScriptClaim:
    """Returns the script's gain. Raises ExportFails if it fails with the export, and ScriptError if without."""
    start = time.monotonic()
    pairs: list[Pair] = []
    with ExitStack() as kept:
        runs = _Runs(command, command.through(run_py), limits, kept, listener)
        while wants_another(pairs, time.monotonic() - start, limits.total_s):
            if len(pairs) % 2:
                fast = runs.fast()
                plain = runs.plain()
            else:
                plain = runs.plain()
                fast = runs.fast()
            pairs.append(Pair(plain, fast))
            times = f"{units.seconds(fast.time_s)} with the export, {units.seconds(plain.time_s)} without"
            listener.note(f"The script's pair {len(pairs)}: {times}.")
        listener.began("comparing the script's results")
        outputs = compare_generated(pairs[0].plain.generated, pairs[1].plain.generated, pairs[0].fast.generated)
        if plain.has_finished:
            outputs += compare_outputs(runs.plain_files[0], runs.plain_files[1], runs.fast_files[0])
    return ScriptClaim.of(pairs, outputs)


def wants_another(pairs: list[Pair], spent_s: float, total_s: float) -> bool:
    count = len(pairs)
    if count < LEAST_PAIRS:
        return True
    if count == MOST_PAIRS:
        return False
    if spent_s * (count + 1) / count > total_s:
        ratios = [fast.time_s / plain.time_s for plain, fast in pairs]
        return count < _ENOUGH_PAIRS and max(ratios) > _AGREEING * min(ratios)
    ratio = ratio_of(pairs)
    assert ratio.low and ratio.high
    return count < _ENOUGH_PAIRS or ratio.high > _NARROW * ratio.low


class _Runs:
    """The first run shows how far all others go: to the script's end, or to the call that it was stopped after."""

    def __init__(
        self, plain: ScriptCommand, fast: ScriptCommand, limits: RunLimits, kept: ExitStack, listener: Listener
    ) -> None:
        self._plain = plain
        self._fast = fast
        self._limits = limits
        self._kept = kept
        self._listener = listener
        self._first: TimedRun | None = None
        self.plain_files: list[Files] = []
        self.fast_files: list[Files] = []

    def plain(self) -> TimedRun:
        return self._run(self._plain, self.plain_files, files_to_keep=2)

    def fast(self) -> TimedRun:
        try:
            return self._run(self._fast, self.fast_files, files_to_keep=1)
        except ScriptError as error:
            raise ExportFails(str(error)) from None

    def _run(self, command: ScriptCommand, files: list[Files], files_to_keep: int) -> TimedRun:
        with ExitStack() as ended:
            run = ended.enter_context(run_script(command, self._options(), self._listener))
            timed = _timed(run, command)
            first = self._first = self._first or timed
            if not (timed.has_finished if first.has_finished else timed.calls >= first.calls):
                raise ScriptError(f"{command} did not get as far as in its first run, in {_SLOWEST} times the time.")
            if timed.has_finished and len(files) < files_to_keep:
                files.append(_files_of(run, command))
                self._kept.push(ended.pop_all())
        return timed

    def _options(self) -> RunOptions:
        seconds = self._limits.seconds
        last_call = None
        if self._first:
            seconds = _SLOWEST * self._first.time_s + _LOADING_S
            if not self._first.has_finished:
                last_call = self._first.calls
        return RunOptions(
            agent=_AGENT,
            agent_options={"last_call": last_call},
            seconds=seconds,
            startup_limit_s=self._limits.startup_s + _LOADING_S,
            seed=_SEED,
        )


def _timed(run: ScriptRun, command: ScriptCommand) -> TimedRun:
    """Of several processes that call modules, the one that got furthest counts."""
    if not run.results:
        raise ScriptError(f"{command} did not get through one call of a module in its time. Raise --seconds.")
    process = max(run.results, key=lambda result: result["calls"])
    has_finished = run.ending is Ending.FINISHED
    usages = [usage for result in run.results for usage in result["usages"]]
    return TimedRun(
        has_finished=has_finished,
        time_s=run.wall_s if has_finished else process["last_end_s"],
        calls=process["calls"],
        first_ends_s=process["first_ends_s"],
        last_end_s=process["last_end_s"],
        last_loading_call=process["last_loading_call"],
        counts=total(usages),
        left_alone=list(dict.fromkeys(reason for usage in usages for reason in usage["left_alone"])),
        generated=[digest for result in run.results for digest in result["generated"]],
    )


def _files_of(run: ScriptRun, command: ScriptCommand) -> Files:
    """Hidden folders are left out, since libraries keep their caches there."""
    files = {}
    for meant, contents in run.written.items():
        name = meant
        if meant.is_relative_to(command.folder):
            name = meant.relative_to(command.folder)
        if contents.is_file() and not any(part.startswith(".") or part == "__pycache__" for part in name.parts):
            files[str(name)] = contents
    if run.stdout.stat().st_size:
        files[_PRINTED] = run.stdout
    return files
