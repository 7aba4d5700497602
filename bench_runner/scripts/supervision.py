"""Follows a running script from outside, until it ends or must be stopped."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bench_runner.core import units
from bench_runner.core.errors import BenchError
from bench_runner.run.listener import Listener
from bench_runner.scripts.activity import IdleClock, find_place, has_loaded_torch
from bench_runner.scripts.boot.channel import Channel, Event, Kind
from bench_runner.scripts.command import ScriptCommand
from bench_runner.scripts.failures import GIVE_INPUT, ScriptError, at, empty_input_hint
from bench_runner.scripts.keeper import Keeper
from bench_runner.scripts.sandbox.sandbox import Sandbox
from bench_runner.scripts.streams import Streams

_POLL_S = 0.025
_LOOK_S = 1.0  # between looks at all the processes, each of which takes milliseconds
_STREAMING_BYTES = 2**15  # A pipe that held as much may soon be full again.
_ALLOW_MORE = "If it needs longer to start, raise --seconds, with which this limit grows."


@dataclass(frozen=True, kw_only=True)
class Limits:
    """How long the supervisor waits for each thing."""

    startup_s: float  # until the first call of a module
    idle_s: float  # for processes that do nothing
    running_s: float  # from that call until a stop is forced
    input_s: float = 1.0  # for input that cannot come. The script may have a timeout of its own.
    piped_input_s: float = 10.0  # for the first byte of a pipe
    straggler_s: float = 10.0  # for a rank that outlives the command
    native_s: float = 10.0  # for native code to let an agent report
    report_s: float = 600.0  # for agents that are busy reporting

    @classmethod
    def for_run(cls, seconds: float, startup_s: float | None) -> "Limits":
        if startup_s is None:
            startup_s = max(60.0, 4 * seconds)
        return cls(
            startup_s=startup_s,
            idle_s=max(20.0, seconds),
            running_s=seconds + max(5.0, seconds / 2),
            piped_input_s=max(10.0, seconds / 2),
        )


class History:
    """The events of a run so far."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.waiting: dict[int, Event] = {}  # for input, by pid
        self._by_kind: dict[Kind, list[Event]] = {kind: [] for kind in Kind}

    def add(self, event: Event) -> None:
        if event.kind is Kind.WAITING:
            self.waiting[event.pid] = event
        elif event.kind is Kind.READ:
            self.waiting.pop(event.pid, None)
        else:
            self.events.append(event)
            self._by_kind[event.kind].append(event)

    def first(self, kind: Kind) -> Event | None:
        return next(iter(self._by_kind[kind]), None)

    def pids(self, kind: Kind) -> set[int]:
        return {event.pid for event in self._by_kind[kind]}

    def unreported(self) -> set[int]:
        """Returns the processes that have called a module, and have not finished."""
        return self.pids(Kind.CALLED) - self.pids(Kind.FINISHED)


@dataclass(kw_only=True)
class Supervision:
    command: ScriptCommand
    limits: Limits
    channel: Channel
    keeper: Keeper
    streams: Streams
    sandbox: Sandbox
    listener: Listener

    def __post_init__(self) -> None:
        self.history = History()
        self.is_forced = False
        self.stuck_place: str | None = None  # of a process that could not report
        self._began_s = time.monotonic()

    def follow(self) -> Event:
        """Returns the command's exit or its stop, once the agents have reported and all its processes are dead."""
        try:
            end = self._wait_for_end()
            if end.kind is Kind.STOP:
                self._collect_reports()
            elif end.code == 0:
                self._wait_for_stragglers()
                self._collect_reports()
        finally:
            self.keeper.kill_all()
        self._take_news()
        return end

    def _take_news(self) -> int:
        """Returns how many bytes the streams moved."""
        for event in self.channel.receive():
            self.history.add(event)
            if event.kind is Kind.FAULT:
                raise BenchError(f"bench-runner failed inside {self.command}, which is not at fault:\n{event.text}")
            if event is self.history.first(Kind.CALLED):
                self.listener.began(f"running {self.command}")
        message = self.sandbox.why_too_full()
        if message:
            raise ScriptError(message)
        return self.streams.pump()

    def _polls(self) -> Iterator[bool]:
        """Yields after each poll whether it is time to look at the processes."""
        looked_s = time.monotonic()
        while True:
            moved_bytes = self._take_news()
            is_time_to_look = time.monotonic() >= looked_s + _LOOK_S
            if is_time_to_look:
                looked_s = time.monotonic()
            yield is_time_to_look
            if moved_bytes < _STREAMING_BYTES:
                time.sleep(_POLL_S)

    def _wait_for_end(self) -> Event:
        self.listener.began(f"waiting for {self.command} to call a module")
        idle_clock = IdleClock()
        polls = self._polls()
        while True:
            has_exited = self.keeper.has_exited()  # before the poll, which then has all that it sent
            is_time_to_look = next(polls)
            end = self.history.first(Kind.STOP) or self.history.first(Kind.EXITED)
            if end:
                return end
            if has_exited:
                return Event(Kind.EXITED, pid=0, time_s=time.monotonic(), code=1)  # The sandbox did not start.
            self._check_input(self._input_limit_s())
            first_call = self.history.first(Kind.CALLED)
            if first_call is None:
                if is_time_to_look:
                    self._check_startup(idle_clock)
            elif time.monotonic() >= first_call.time_s + self.limits.running_s:
                self._check_input(self.limits.input_s)
                self.is_forced = True
                return Event(Kind.STOP, pid=0, time_s=time.monotonic())

    def _input_limit_s(self) -> float:
        if self.streams.stdin.may_come:
            return self.limits.piped_input_s
        return self.limits.input_s

    def _check_input(self, limit_s: float) -> None:
        if self.streams.stdin.has_come:  # A stream may pause.
            return
        for event in self.history.waiting.values():
            if time.monotonic() >= event.time_s + limit_s and self._reads_our_input(event.pid):
                raise self._waits_for_input(event)

    def _reads_our_input(self, pid: int) -> bool:
        """A process may also wait for another of the script's, through a pipe between them."""
        try:
            return os.path.samestat(Path(f"/proc/{pid}/fd/0").stat(), os.fstat(self.streams.stdin.descriptor))
        except OSError:
            return False

    def _waits_for_input(self, event: Event) -> ScriptError:
        return ScriptError(f"{self.command} waits for input{at(event.text)}, and none comes. {GIVE_INPUT}")

    def _check_startup(self, idle_clock: IdleClock) -> None:
        processes = self.keeper.processes()
        idle_s = idle_clock.idle_s(processes)
        if idle_s >= self.limits.idle_s:
            if self.history.waiting:
                raise self._waits_for_input(next(iter(self.history.waiting.values())))
            raise ScriptError(
                f"{self.command} has called no module, and has done nothing for {units.seconds(idle_s)}"
                f"{at(self._place())}. It may wait for input, a server, a request or another rank. {_ALLOW_MORE}"
                f"{empty_input_hint(self.history.events)}"
            )
        if time.monotonic() >= self._began_s + self.limits.startup_s:
            raise ScriptError(
                f"{self.command} has called no module after {units.seconds(self.limits.startup_s)}, and was stopped"
                f"{at(self._place())}. {_ALLOW_MORE}{empty_input_hint(self.history.events)}"
            )
        if not self.history.first(Kind.IMPORTED_TORCH) and any(map(has_loaded_torch, processes)):
            self._refuse_unwatched_python({process.pid for process in processes})

    def _refuse_unwatched_python(self, pids: set[int]) -> None:
        """Nothing would keep such a process from logging to a tracker."""
        self._take_news()
        if not self.history.pids(Kind.BOOTED) & pids:
            raise ScriptError(
                f"{self.command} runs torch in a Python that cannot be watched. That must be 3.10 or later, run "
                "without -I, -E or -S, and keep the PYTHONPATH that it is given, as in PYTHONPATH=src:$PYTHONPATH. "
                "Or give the Python command itself after --."
            )

    def _place(self) -> str:
        booted = self.history.pids(Kind.BOOTED)
        pids = [process.pid for process in reversed(self.keeper.processes()) if process.pid in booted]
        with_torch = self.history.pids(Kind.IMPORTED_TORCH)
        return find_place(self.channel, sorted(pids, key=lambda pid: pid not in with_torch))

    def _awaited(self) -> set[int]:
        """Returns the processes that are alive and have yet to report."""
        if not self.history.unreported():
            return set()
        return self.history.unreported() & {process.pid for process in self.keeper.processes()}

    def _wait_for_stragglers(self) -> None:
        """The first rank of Lightning's DDP is the command, and does not wait for the others."""
        deadline_s = time.monotonic() + self.limits.straggler_s
        for _ in self._polls():
            if not self._awaited() or time.monotonic() >= deadline_s:
                return

    def _collect_reports(self) -> None:
        self.listener.began(f"collecting what was seen of {self.command}")
        descriptor = self.channel.signal_stop()
        try:
            self._wait_for_reports()
        finally:
            os.close(descriptor)

    def _wait_for_reports(self) -> None:
        began_s = time.monotonic()
        idle_clock = IdleClock()
        for is_time_to_look in self._polls():
            if not self.history.unreported():
                return
            if not is_time_to_look:
                continue
            awaited = self._awaited()
            if not awaited:
                return
            waited_s = time.monotonic() - began_s
            reporting = awaited & self.history.pids(Kind.HELD)
            if reporting:
                processes = [process for process in self.keeper.processes() if process.pid in reporting]
                is_stuck = idle_clock.idle_s(processes) >= self.limits.idle_s or waited_s >= self.limits.report_s
            else:
                is_stuck = waited_s >= self.limits.native_s
            if is_stuck:
                self.stuck_place = find_place(self.channel, sorted(awaited))
                return
