"""A sweep's folder: its plan, and the claims of the commands that ran it."""

import getpass
import os
import secrets
import shlex
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

import psutil

from bench_runner.config.experiment import Experiment
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree
from bench_runner.store.json_files import DamagedFile, names_in, read_json, write_json
from bench_runner.store.record import now

_IMPORTED_OWNER = "(imported)"
HEARTBEAT_S = 30
SILENCE_S = 180  # after which a command on another host counts as dead


def current_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return str(os.getuid())


def new_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


def _birth(pid: int) -> float:
    """Tells a process from a later one with its id. Counted from boot, so setting the clock leaves it alone."""
    return psutil.Process(pid).create_time() - psutil.boot_time()


def _as_plan(experiments: Sequence[Experiment]) -> Tree:
    """After the first, only the sections that differ from the one before. Whole, 100,000 would not fit in 1 GiB."""
    entries, before = [], Tree()
    for experiment in experiments:
        spelled = {key: repr(value) for key, value in experiment.plain.items()}  # since 1 == 1.0 == True
        changes = {key: experiment.plain[key] for key in spelled if spelled[key] != before.get(key)}
        own = {"changes": changes} if list(spelled) == list(before) else {"config": experiment.plain}
        entries.append({"signature": experiment.signature, **own})
        before = spelled
    return {"experiments": entries}


@dataclass(frozen=True)
class Claim:
    """Says that one command is running the sweep, so that its unfinished rows are not yet `cancelled`."""

    path: Path
    host: str
    pid: int
    birth: float

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()

    def is_live(self) -> bool:
        try:
            if not self.is_here:
                return time.time() - self.path.stat().st_mtime < SILENCE_S
            is_same = abs(_birth(self.pid) - self.birth) < 2
            return is_same and psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        except (psutil.Error, FileNotFoundError):
            return False


@dataclass(frozen=True)
class Sweep:
    folder: Path
    name: str | None
    owner: str
    created_at: str
    command: str
    imported: str | None = None  # the file that it first came from

    @property
    def id(self) -> str:
        return self.folder.name

    @classmethod
    def create(cls, sweeps_dir: Path, experiments: Sequence[Experiment], name: str | None, command: str) -> "Sweep":
        """Saves the plan. Others see the sweep only once it is claimed."""
        folder = sweeps_dir / new_id()
        write_json(folder / "plan.json", _as_plan(experiments), exclusive=True)
        return cls(folder, name, current_user(), now(), command)

    @classmethod
    def create_imported(cls, folder: Path, name: str | None, created_at: str, source: str) -> "Sweep":
        with suppress(FileExistsError):
            write_json(folder / "plan.json", {"experiments": [], "positions": [], "cancelled": []}, exclusive=True)
        return cls(folder, name, _IMPORTED_OWNER, created_at, shlex.join(["bench-runner", "import", source]), source)

    @classmethod
    def load(cls, folder: Path) -> "Sweep":
        fields = ("name", "owner", "created_at", "command")
        content = read_json(folder / "sweep.json", fields)
        name, owner, created_at, command = (content[field] for field in fields)
        return cls(folder, name, owner, created_at, command, content.get("imported"))

    @cached_property
    def _plan(self) -> tuple[list[Experiment], list[int] | None, set[tuple[int, str]]]:
        path, experiments, plain = self.folder / "plan.json", [], Tree()
        try:
            content = read_json(path, ("experiments",))
            for entry in content["experiments"]:
                plain = entry["config"] if "config" in entry else plain | entry["changes"]
                experiments.append(Experiment(entry["signature"], plain))
            return experiments, content.get("positions"), set(map(tuple, content.get("cancelled", ())))
        except (KeyError, TypeError):
            raise DamagedFile(path, "is damaged: its experiments have the wrong form") from None

    @property
    def experiments(self) -> list[Experiment]:
        """Their configs share sections, so copy one before changing it."""
        return self._plan[0]

    @cached_property
    def by_position(self) -> dict[int, Experiment]:
        """An imported sweep lacks the positions that its file lacked."""
        return dict(zip(self._plan[1] or range(len(self.experiments)), self.experiments, strict=False))

    def expects(self, position: int, benchmark: str) -> bool:
        """Whether it is `cancelled` for as long as it has no result."""
        return self.imported is None or (position, benchmark) in self._plan[2]

    def imported_plan(self) -> tuple[dict[int, Experiment], set[tuple[int, str]]]:
        """With what its files had as `cancelled`."""
        return dict(self.by_position), set(self._plan[2])

    def save_imported_plan(self, plan: dict[int, Experiment], cancelled: set[tuple[int, str]]) -> None:
        more = {"positions": sorted(plan), "cancelled": sorted(cancelled)}
        write_json(self.folder / "plan.json", _as_plan([plan[position] for position in sorted(plan)]) | more)

    def extend(self, experiment: Experiment) -> int:
        """Adds to the plan of a sweep that this command has claimed, and returns the new position."""
        write_json(self.folder / "plan.json", _as_plan([*self.experiments, experiment]))
        self.by_position[len(self.experiments)] = experiment
        self.experiments.append(experiment)
        return len(self.experiments) - 1

    def _claim_numbers(self) -> list[int]:
        stems = (name.partition(".")[0] for name in names_in(self.folder / "claims"))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def _read_claim(self, number: int) -> Claim | None:
        path, fields = self.folder / "claims" / f"{number}.json", ("host", "pid", "birth")
        try:
            content = read_json(path, fields)
        except DamagedFile:  # A new claim can be empty for an instant, and is then of a command that we cannot see.
            return Claim(path, "another host", 0, 0) if path.exists() else None
        return Claim(path, *(content[field] for field in fields))

    def live_claim(self) -> Claim | None:
        numbers = self._claim_numbers()
        claim = self._read_claim(numbers[-1]) if numbers else None
        return claim if claim and claim.is_live() else None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Claims are numbered, and only one of two commands can create the next one."""
        number = max(self._claim_numbers(), default=0) + 1
        path = self.folder / "claims" / f"{number}.json"
        content = {"host": socket.gethostname(), "pid": os.getpid(), "birth": _birth(os.getpid())}
        if claim := self.live_claim():
            raise UsageError(
                f"Sweep {self.id} is still running, as process {claim.pid} on {claim.host}. "
                f"Wait for it, or run: bench-runner cancel {self.id}"
            )
        try:
            write_json(path, content, exclusive=True)
        except FileExistsError:
            raise UsageError(f"Another command has just resumed sweep {self.id}.") from None
        stop = threading.Event()
        threading.Thread(target=_beat, args=(path, stop), daemon=True).start()
        try:
            if not (self.folder / "sweep.json").exists():
                fields = {"name": self.name, "owner": self.owner, "created_at": self.created_at}
                write_json(self.folder / "sweep.json", {**fields, "command": self.command, "imported": self.imported})
            yield
        finally:
            stop.set()
            with suppress(OSError):
                path.rename(path.with_suffix(".ended"))  # A rename works on a full disk too.


def _beat(path: Path, stop: threading.Event) -> None:
    while not stop.wait(HEARTBEAT_S):
        with suppress(OSError):
            os.utime(path)
