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
from dataclasses import dataclass, replace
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
    """A unique id that starts with the time, so that ids sort by age."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


def _birth(pid: int) -> float:
    """When a process started, which tells it from a later one with its id.

    It is counted from boot, so setting the clock leaves it alone.
    """
    return psutil.Process(pid).create_time() - psutil.boot_time()


def _as_plan(experiments: Sequence[Experiment]) -> Tree:
    """The content of plan.json.

    After the first experiment, each has only the sections that differ from the one before. Whole, 100,000 experiments
    would not fit in 1 GiB.
    """
    entries = []
    previous: dict[str, str] = {}
    for experiment in experiments:
        spelled = {key: repr(value) for key, value in experiment.plain.items()}  # since 1 == 1.0 == True
        if list(spelled) == list(previous):
            changes = {key: experiment.plain[key] for key in spelled if spelled[key] != previous[key]}
            entries.append({"signature": experiment.signature, "changes": changes})
        else:
            entries.append({"signature": experiment.signature, "config": experiment.plain})
        previous = spelled
    return {"experiments": entries}


@dataclass(frozen=True)
class _Plan:
    """What plan.json holds. Only an imported sweep has `positions` and `cancelled`."""

    experiments: list[Experiment]
    positions: list[int] | None  # of the experiments, since a file may lack some
    cancelled: set[tuple[int, str]]  # the positions and benchmarks that its files had as `cancelled`
    current: list[int] | None  # the positions of a grid's points, once it has been revised

    @classmethod
    def load(cls, path: Path) -> "_Plan":
        content = read_json(path, ("experiments",))
        experiments = []
        config: Tree = {}
        try:
            for entry in content["experiments"]:
                config = entry["config"] if "config" in entry else config | entry["changes"]
                experiments.append(Experiment(entry["signature"], config))
            current = content.get("current")
            if current and not set(current) <= set(range(len(experiments))):
                raise TypeError
            return cls(experiments, content.get("positions"), set(map(tuple, content.get("cancelled", ()))), current)
        except (KeyError, TypeError):
            raise DamagedFile(path, "is damaged: its experiments have the wrong form") from None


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
            is_same_process = abs(_birth(self.pid) - self.birth) < 2
            return is_same_process and psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        except (psutil.Error, FileNotFoundError):
            return False


@dataclass(frozen=True)
class Sweep:
    """The experiments that one command planned. The plan is read when it is first needed."""

    folder: Path
    name: str | None
    owner: str
    created_at: str
    command: str
    imported: str | None = None  # the file that it first came from
    revised_at: str | None = None  # when a named grid was last run. Other sweeps have none.

    @property
    def is_grid(self) -> bool:
        return self.revised_at is not None

    @property
    def planned_at(self) -> str:
        return self.revised_at or self.created_at

    @property
    def id(self) -> str:
        return self.folder.name

    @classmethod
    def create(
        cls, sweeps_dir: Path, experiments: Sequence[Experiment], name: str | None, command: str, is_grid: bool = False
    ) -> "Sweep":
        """Saves the plan. Others see the sweep only once it is claimed."""
        folder = sweeps_dir / new_id()
        write_json(folder / "plan.json", _as_plan(experiments), exclusive=True)
        revised_at = now() if is_grid else None
        return cls(folder, name, owner=current_user(), created_at=now(), command=command, revised_at=revised_at)

    @classmethod
    def create_imported(cls, folder: Path, name: str | None, created_at: str, source: str) -> "Sweep":
        """An empty sweep for rows from the file `source`."""
        with suppress(FileExistsError):
            write_json(folder / "plan.json", {"experiments": [], "positions": [], "cancelled": []}, exclusive=True)
        command = shlex.join(["bench-runner", "import", source])
        return cls(folder, name, owner=_IMPORTED_OWNER, created_at=created_at, command=command, imported=source)

    @classmethod
    def load(cls, folder: Path) -> "Sweep":
        content = read_json(folder / "sweep.json", ("name", "owner", "created_at", "command"))
        return cls(
            folder,
            name=content["name"],
            owner=content["owner"],
            created_at=content["created_at"],
            command=content["command"],
            imported=content.get("imported"),
            revised_at=content.get("revised_at"),
        )

    def _publish(self) -> None:
        """Writes sweep.json, from when on other commands see the sweep."""
        content = {
            "name": self.name,
            "owner": self.owner,
            "created_at": self.created_at,
            "command": self.command,
            "imported": self.imported,
            "revised_at": self.revised_at,
        }
        write_json(self.folder / "sweep.json", content)

    @cached_property
    def _plan(self) -> _Plan:
        return _Plan.load(self.folder / "plan.json")

    @property
    def experiments(self) -> list[Experiment]:
        """The planned experiments. Their configs share sections, so copy one before changing it."""
        return self._plan.experiments

    @cached_property
    def by_position(self) -> dict[int, Experiment]:
        """The experiments by position. An imported sweep lacks the positions that its file lacked."""
        positions = self._plan.positions or range(len(self.experiments))
        return dict(zip(positions, self.experiments, strict=False))

    @cached_property
    def current(self) -> dict[int, Experiment]:
        """The experiments by position, without the points that have left a grid, and in the grid's latest order."""
        if self._plan.current is None:
            return self.by_position
        return {position: self.experiments[position] for position in self._plan.current}

    def revised(self, experiments: Sequence[Experiment], current: list[int], command: str) -> "Sweep":
        """Saves the new plan of a grid that this command has claimed, and returns the grid as it now stands."""
        write_json(self.folder / "plan.json", _as_plan(experiments) | {"current": current})
        grid = replace(self, command=command, revised_at=now())
        grid._publish()
        return grid

    def expects(self, position: int, benchmark: str) -> bool:
        """Whether this benchmark gets a `cancelled` row for as long as it has no result."""
        if self.imported is None:
            return position in self.current
        return (position, benchmark) in self._plan.cancelled

    def imported_plan(self) -> tuple[dict[int, Experiment], set[tuple[int, str]]]:
        """Copies of `by_position`, and of the positions and benchmarks that the imported files had as `cancelled`."""
        return dict(self.by_position), set(self._plan.cancelled)

    def save_imported_plan(self, plan: dict[int, Experiment], cancelled: set[tuple[int, str]]) -> None:
        positions = sorted(plan)
        content = _as_plan([plan[position] for position in positions])
        write_json(self.folder / "plan.json", content | {"positions": positions, "cancelled": sorted(cancelled)})

    def extend(self, experiment: Experiment) -> int:
        """Adds to the plan of a sweep that this command has claimed, and returns the new position."""
        write_json(self.folder / "plan.json", _as_plan([*self.experiments, experiment]))
        position = len(self.experiments)
        self.by_position[position] = experiment
        self.experiments.append(experiment)
        return position

    def _claim_numbers(self) -> list[int]:
        stems = (name.partition(".")[0] for name in names_in(self.folder / "claims"))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def _read_claim(self, number: int) -> Claim | None:
        path = self.folder / "claims" / f"{number}.json"
        try:
            content = read_json(path, ("host", "pid", "birth"))
        except DamagedFile:
            if not path.exists():
                return None
            # A new claim can be empty for an instant, and is then of a command that we cannot see.
            return Claim(path, host="another host", pid=0, birth=0)
        return Claim(path, host=content["host"], pid=content["pid"], birth=content["birth"])

    def live_claim(self) -> Claim | None:
        """The claim of the command that is running the sweep, if one is."""
        numbers = self._claim_numbers()
        if not numbers:
            return None
        claim = self._read_claim(numbers[-1])
        return claim if claim and claim.is_live() else None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the sweep for this command. Claims are numbered, and only one of two commands can create the next."""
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
        threading.Thread(target=_send_heartbeats, args=(path, stop), daemon=True).start()
        try:
            if not (self.folder / "sweep.json").exists():
                self._publish()
            yield
        finally:
            stop.set()
            with suppress(OSError):
                path.rename(path.with_suffix(".ended"))  # A rename works on a full disk too.


def _send_heartbeats(path: Path, stop: threading.Event) -> None:
    while not stop.wait(HEARTBEAT_S):
        with suppress(OSError):
            os.utime(path)
