"""Runs a script once, with an agent in it and its writes held back."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from bench_runner.core import units
from bench_runner.run.interrupts import signals_interrupt
from bench_runner.run.listener import Listener
from bench_runner.scripts.boot.channel import VARIABLE, Channel, Event, Kind, Request
from bench_runner.scripts.command import ScriptCommand
from bench_runner.scripts.environment import script_environment
from bench_runner.scripts.failures import ScriptError as ScriptError
from bench_runner.scripts.failures import at, describe_failure, describe_no_module
from bench_runner.scripts.keeper import SANDBOX_FOLDER, Keeper
from bench_runner.scripts.sandbox.sandbox import Sandbox, describe_sandbox
from bench_runner.scripts.streams import Streams
from bench_runner.scripts.supervision import Limits, Supervision

_STOPWATCH = Path(__file__).with_name("stopwatch.py")


class Ending(StrEnum):
    FINISHED = "finished"  # by itself, with exit code 0
    STOPPED = "stopped"  # by its agent, or once its time was over


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    agent: str  # module:class
    agent_options: dict[str, Any] = field(default_factory=dict)
    seconds: float  # from the first call of a module
    startup_limit_s: float | None = None  # until that call. The default follows from `seconds`.
    seed: int | None = None  # for Python, NumPy and torch, before the script's first line


@dataclass(frozen=True, kw_only=True)
class ScriptRun:
    """A run that has ended. Its paths last as long as `run_script`'s block."""

    ending: Ending
    wall_s: float  # from the launch to the exit or the stop, without the sandbox's own set-up
    results: list[Any]  # of each agent that reported something
    folder: Path  # the agents'
    stdout: Path
    stderr: Path
    written: dict[Path, Path]  # for each file that the script meant to write, where its contents lie instead


@contextmanager
def run_script(command: ScriptCommand, options: RunOptions, listener: Listener) -> Iterator[ScriptRun]:
    """Yields the finished run. Raises ScriptError if the script fails or calls no module. No process is left."""
    with signals_interrupt(), ExitStack() as stack:
        streams = stack.enter_context(closing(Streams()))
        keeper = stack.enter_context(closing(Keeper(streams.descriptors)))
        folder = keeper.scratch / "agents"
        channel = Channel(str(keeper.scratch / "channel"))
        writable = [folder, Path(channel.folder)]
        for path in writable:
            path.mkdir()
        sandbox = stack.enter_context(closing(Sandbox(keeper.scratch / SANDBOX_FOLDER, command, writable=writable)))
        supervision = Supervision(
            command=command,
            limits=Limits.for_run(options.seconds, options.startup_limit_s),
            channel=channel,
            keeper=keeper,
            streams=streams,
            sandbox=sandbox,
            listener=listener,
        )
        _launch(supervision, options, folder)
        end = supervision.follow()
        _check_outcome(supervision, end)
        launch = supervision.history.first(Kind.LAUNCHED)
        assert launch
        reporters = supervision.history.pids(Kind.CALLED) - supervision.history.unreported()
        results = [channel.read_result(pid) for pid in sorted(reporters)]
        yield ScriptRun(
            ending=Ending.STOPPED if end.kind is Kind.STOP else Ending.FINISHED,
            wall_s=end.time_s - launch.time_s,
            results=[result for result in results if result is not None],
            folder=folder,
            stdout=streams.stdout.save(keeper.scratch / "stdout"),
            stderr=streams.stderr.save(keeper.scratch / "stderr"),
            written=sandbox.written(),
        )


def announce(command: ScriptCommand, how_often: str, listener: Listener) -> None:
    """Says how often the script is about to run, such as `once, for 30 s`, and what cannot be held back."""
    listener.note(
        f"{command} will run {how_often}. {describe_sandbox(command)} It logs nothing to W&B, MLflow and the like. "
        "What else it sends out cannot be held back, such as a write to a database server or a bucket."
    )


def _launch(supervision: Supervision, options: RunOptions, folder: Path) -> None:
    command = supervision.command
    channel = supervision.channel
    request = Request(
        agent=options.agent,
        options=options.agent_options,
        folder=str(folder),
        seconds=options.seconds,
        seed=options.seed,
        environment=supervision.sandbox.environment,
    )
    channel.create(request)
    variables = request.environment | {VARIABLE: channel.folder}
    environment = script_environment(command, variables, shims=supervision.keeper.scratch / "shims")
    if options.seed is not None:
        environment.setdefault("PYTHONHASHSEED", str(options.seed % 2**32))  # for the order of a set
    words = [sys.executable, "-IS", str(_STOPWATCH), channel.folder, *command.program_words]
    supervision.keeper.launch(supervision.sandbox.wrap(words), command.folder, environment)


def _check_outcome(supervision: Supervision, end: Event) -> None:
    """Raises ScriptError for a run that is of no use, and notes what the user should know of another."""
    command = supervision.command
    history = supervision.history
    callers = history.pids(Kind.CALLED)
    crashed = history.pids(Kind.CRASHED)
    lost = callers & (crashed | history.unreported())
    if supervision.stuck_place is not None and lost == callers:
        raise ScriptError(
            f"{command} was stuck in native code{at(supervision.stuck_place)} when its time was over, so it was "
            "killed before it could report. If that call does end, raise --seconds."
        )
    # A pipeline or a shell script may hide a failure behind exit code 0, and the other ranks may hang on it.
    has_hidden_failure = bool(crashed or lost) and lost == callers
    if end.code or has_hidden_failure or (end.kind is Kind.STOP and callers & crashed):
        stderr = supervision.streams.stderr.tail()
        message = describe_failure(command, end.code, history.events, supervision.streams.stdout.tail(), stderr)
        raise ScriptError("\n".join(filter(None, [message, supervision.sandbox.hint(stderr)])))
    if not callers:
        raise ScriptError(describe_no_module(command, history.events, supervision.streams.stderr.tail()))
    if lost:
        supervision.listener.note(
            f"{len(lost)} of the {len(callers)} processes that called a module failed or were killed, so the result "
            "has only a part of their work."
        )
    if supervision.is_forced:
        places = [event.text for event in history.events if event.kind is Kind.HELD and event.pid in callers]
        supervision.listener.note(
            f"{command} had not ended {units.seconds(supervision.limits.running_s)} after its first call of a "
            f"module, and was stopped{at(next(iter(places), ''))}."
        )
