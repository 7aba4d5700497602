"""Runs a script once, with an agent in it and its writes held back."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from bench_runner.core.errors import BenchError
from bench_runner.run.listener import Listener
from bench_runner.scripts.command import ScriptCommand
from bench_runner.scripts.sandbox.sandbox import Sandbox


class ScriptError(BenchError):
    """The script failed, called no module, or waited for input. The message holds its own traceback, if any."""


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
    with tempfile.TemporaryDirectory(prefix="bench-runner-") as scratch:
        folder = Path(scratch, "agents")
        folder.mkdir()
        sandbox = Sandbox(Path(scratch, "sandbox"), command, writable=[folder])
        launched_s = time.monotonic()
        request = {
            "agent": options.agent,
            "options": options.agent_options,
            "folder": str(folder),
            "seconds": options.seconds,
            "launched_s": launched_s,
        }
        boot = str(Path(__file__).with_name("boot"))
        environment = os.environ | sandbox.environment
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")]))
        environment["BENCH_RUNNER_AGENT"] = json.dumps(request)
        stdout = Path(scratch, "stdout")
        stderr = Path(scratch, "stderr")
        with stdout.open("wb") as out, stderr.open("wb") as err:
            words = sandbox.wrap(command.words)
            done = subprocess.run(
                words, cwd=command.folder, env=environment, stdin=subprocess.DEVNULL, stdout=out, stderr=err
            )
        if done.returncode:
            raise ScriptError(f"{command} failed:\n{stderr.read_text(errors='replace')}")
        yield ScriptRun(
            ending=Ending.STOPPED if (folder / "stopped").exists() else Ending.FINISHED,
            wall_s=time.monotonic() - launched_s,
            results=[json.loads(file.read_text()) for file in sorted(folder.glob("result-*.json"))],
            folder=folder,
            stdout=stdout,
            stderr=stderr,
            written=sandbox.written(),
        )


def announce(command: ScriptCommand, how_often: str, listener: Listener) -> None:
    """Says how often the script is about to run, such as `once, for 30 s`, and what cannot be held back."""
    listener.note(f"{command} will run {how_often}.")
