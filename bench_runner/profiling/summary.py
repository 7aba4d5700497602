"""Joins what was watched in a script's processes into one profile."""

import linecache
from collections import defaultdict

from bench_runner.profiling.profile import Line, ModuleProfile, Phase, Profile, Rank
from bench_runner.profiling.watched import CalledModule, WatchedProcess

_MOST_LINES = 10
_LONG_CUT_OFF_S = 2.0
_SMALLEST_LINE_SHARE = 0.002


def in_order(processes: list[WatchedProcess]) -> dict[int, WatchedProcess]:
    """Returns the processes by rank. Those without ranks of their own are numbered, the busiest first."""
    by_rank = {process.rank: process for process in processes if process.rank is not None}
    if len(by_rank) == len(processes):
        return dict(sorted(by_rank.items()))
    return dict(enumerate(sorted(processes, key=lambda process: -process.watched_s)))


def summarize(command: str, has_finished: bool, ranks: dict[int, WatchedProcess]) -> Profile:
    """Returns the profile without its layers and findings."""
    processes = list(ranks.values())
    first = processes[0]
    timed_s = sum(process.timed_s() for process in processes)
    return Profile(
        command=command,
        has_finished=has_finished,
        device=max(first.modules, key=lambda module: module.time_s).device,
        startup_s=first.startup_s,
        watched_s=first.watched_s,
        ending_s=first.ending_s if has_finished else 0.0,
        steps=first.steps,
        timed_steps=first.timed_steps,
        step_phases_s=_mean_step(processes),
        modules=_modules(processes, timed_s),
        lines=_lines(processes, timed_s),
        ranks=[
            Rank(rank=rank, steps=process.steps, step_phases_s=_mean_step([process]), timeline=process.timeline)
            for rank, process in ranks.items()
        ],
        notes=_notes(first) + _faults(processes),
    )


def _mean_step(processes: list[WatchedProcess]) -> dict[Phase, float]:
    steps = sum(process.timed_steps for process in processes)
    phases_s = [process.phases_s() for process in processes]
    return {phase: sum(times[phase] for times in phases_s) / steps for phase in Phase}


def _modules(processes: list[WatchedProcess], timed_s: float) -> list[ModuleProfile]:
    """A module's calls are those of the first rank that has it, and its share is of all ranks' time."""
    called: dict[str, CalledModule] = {}
    for process in processes:
        for module in process.modules:
            called.setdefault(module.name, module)
    modules = [
        ModuleProfile(
            **module.model_dump(exclude={"device"}),
            share=sum(process.forward_s(name) for process in processes) / timed_s,
        )
        for name, module in called.items()
    ]
    return sorted(modules, key=lambda module: (module.share, module.time_s), reverse=True)


def _lines(processes: list[WatchedProcess], timed_s: float) -> list[Line]:
    callees_s: defaultdict[tuple[str, int], defaultdict[str | None, float]] = defaultdict(lambda: defaultdict(float))
    for process in processes:
        for sample in process.samples(on_host=False):
            if sample.phase is Phase.OTHER and sample.stack:
                callees_s[sample.stack[0].file, sample.stack[0].line][sample.callee] += sample.time_s
    lines = [
        Line(
            file=file,
            line=line,
            code=linecache.getline(file, line).strip(),
            callee=max(times, key=times.__getitem__),
            share=sum(times.values()) / timed_s,
        )
        for (file, line), times in callees_s.items()
    ]
    lines.sort(key=lambda line: line.share, reverse=True)
    return [line for line in lines[:_MOST_LINES] if line.share >= _SMALLEST_LINE_SHARE]


def _notes(process: WatchedProcess) -> list[str]:
    notes = []
    longest = max(process.cut_off, key=lambda step: step.duration_s, default=None)
    if longest is not None and longest.is_counted:
        notes.append(
            f"The script was stopped within its first step, at {longest.place}, so a whole step takes longer than "
            "is shown. Give it more time with --seconds."
        )
    elif not process.is_warm:
        notes.append("Only the script's first step could be timed, so the times include warming up.")
    if longest is not None and not longest.is_counted and longest.duration_s > _LONG_CUT_OFF_S:
        notes.append(
            f"The script was stopped at {longest.place}, {longest.duration_s:.1f} s after its last step began. "
            "That time is left out."
        )
    return notes


def _faults(processes: list[WatchedProcess]) -> list[str]:
    faults = {part: error for process in processes for part, error in process.faults.items()}
    return [f"The {part} are missing, through a fault of bench-runner: {error}" for part, error in faults.items()]
