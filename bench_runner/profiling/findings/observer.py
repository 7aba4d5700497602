"""Gathers, inside the script, what the rules need."""

import contextlib
import threading
import time
from dataclasses import asdict
from typing import Any

from torch.utils.data import DataLoader

from bench_runner.portable.outermost import ModuleCall
from bench_runner.profiling.findings.inside import compiler
from bench_runner.profiling.findings.inside.cores import available_cores, local_ranks
from bench_runner.profiling.findings.inside.loaders import LoaderLog
from bench_runner.profiling.findings.inside.schedule import TrialSchedule
from bench_runner.profiling.findings.inside.sites import SiteLog, is_being_recorded
from bench_runner.profiling.findings.observed import Observed
from bench_runner.profiling.inside.observer import CallKind, Observer, kind_of
from bench_runner.scripts.place import Place

_MOST_SITES = 256
_PLANNING_GAP_S = 0.1


class FindingsObserver(Observer):
    """Counts what each call site and loader does. In an inspected step, it tries fixes in a forked copy."""

    def __init__(self) -> None:
        self._observed = Observed(cores=available_cores(), local_ranks=local_ranks())
        self._sites: dict[CallKind, SiteLog] = {}
        self._running: dict[int, SiteLog] = {}  # by thread
        self._awaiting_backward: set[SiteLog] = set()
        self._loaders = LoaderLog()
        self._schedule = TrialSchedule(self._free_cores)
        self._planned_s = 0.0
        self._undoing = contextlib.ExitStack()
        self._loaders.note_constructions(self._undoing)

    def on_call(self, call: ModuleCall, name: str, place: Place) -> None:
        key = kind_of(call, place)
        log = self._sites.get(key)
        if log is None:
            if len(self._sites) >= _MOST_SITES or is_being_recorded():
                return
            log = SiteLog(call, name, place)
            self._sites[key] = log
        log.before(call, self._observed.backward_passes, self._observed.optimizer_steps)
        self._running[threading.get_ident()] = log

    def on_return(
        self, call: ModuleCall, name: str, place: Place, result: object, duration_s: float, is_timed: bool
    ) -> None:
        log = self._running.pop(threading.get_ident(), None)
        if log is not None:
            log.after(result, duration_s, is_timed, self._observed.backward_passes)
            if log.site.recent_graphs:
                self._awaiting_backward.add(log)

    def on_repeats(self, kind: CallKind, calls: int, time_s: float) -> None:
        if kind in self._sites:
            site = self._sites[kind].site
            site.repeats += calls
            site.time_s += time_s

    def on_batch(
        self,
        loader: DataLoader[Any],
        iterator: object,
        place: Place,
        wait_s: float,
        cpu_s: float,
        is_first: bool,
        is_timed: bool,
    ) -> None:
        self._loaders.note_batch(
            loader, iterator, place, wait_s=wait_s, cpu_s=cpu_s, is_first=is_first, is_timed=is_timed
        )

    def on_phase(self, phase: str) -> None:
        if phase == "optimizer":
            self._observed.optimizer_steps += 1
        elif phase == "backward":
            self._observed.backward_passes += 1
            while self._awaiting_backward:
                self._awaiting_backward.pop().after_backward()

    def wants_inspection(self, steps: int, elapsed_s: float) -> bool:
        now_s = time.monotonic()
        if steps < 2 or now_s - self._planned_s < _PLANNING_GAP_S:
            return False
        self._planned_s = now_s
        return bool(self._schedule.due(list(self._sites.values())))

    def begin_inspection(self) -> None:
        self._schedule.run(list(self._sites.values()))

    def detach(self) -> None:
        self._undoing.close()

    def result(self) -> Any:
        self._undoing.close()
        observed = self._observed
        logs = list(self._sites.values())
        if not any(log.site.time_s for log in logs):  # The profile then rests on the steps that were not timed.
            for log in logs:
                log.site.time_s = log.untimed_s
        with contextlib.suppress(Exception):  # These records are private to torch, and change with its releases.
            observed.graph_breaks = compiler.graph_breaks()
            observed.recompiles = compiler.recompiles()
        self._schedule.run(logs, is_ending=True)
        for log in logs:
            log.site.padding = log.padding.summary()
        observed.cores = available_cores()
        observed.sites = [log.site for log in logs]
        observed.loaders = list(self._loaders.loaders.values())
        return asdict(observed)

    def _free_cores(self) -> float:
        return self._observed.cores / self._observed.local_ranks - self._loaders.busy_cores()
