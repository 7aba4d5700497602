"""How the supervisor and a script's processes reach each other: through the files of one folder."""

import json
import os
import signal
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from enum import Enum
from typing import Any

VARIABLE = "BENCH_RUNNER_CHANNEL"  # names the folder
DUMP_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGURG)  # makes a process write its stacks


@dataclass(frozen=True, kw_only=True)
class Request:
    """What each process is to do."""

    agent: str
    options: dict[str, Any]
    folder: str
    seconds: float
    seed: int | None
    environment: dict[str, str]  # that every child needs, whatever environment the script gives it


class Kind(Enum):
    LAUNCHED = "launched"  # The command begins.
    EXITED = "exited"  # The command has ended, with `code`.
    BOOTED = "booted"  # A Python has started.
    IMPORTED_TORCH = "imported torch"
    CALLED = "called"  # a process's first module
    WAITING = "waiting"  # for standard input, at `text`
    READ = "read"  # That wait is over.
    NO_INPUT = "no input"  # Standard input was empty, at `text`.
    STOP = "stop"  # An agent ends the run.
    HELD = "held"  # A process runs no more of the script. It was at `text`.
    FINISHED = "finished"  # Its result, if any, is written.
    CRASHED = "crashed"  # with the traceback in `text`, or with `code`
    FAULT = "fault"  # of ours, with the traceback in `text`


@dataclass(frozen=True)
class Event:
    kind: Kind
    pid: int
    time_s: float  # by `time.monotonic`
    text: str = ""
    code: int = 0


class Channel:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.events_file = f"{folder}/events"  # a line of JSON for each
        self.stacks_file = f"{folder}/stacks"
        self._request_file = f"{folder}/request"
        self._stop_file = f"{folder}/stop"  # a FIFO, so that waiting for the stop takes no polling
        self._read_bytes = 0

    def create(self, request: Request) -> None:
        os.mkfifo(self._stop_file)
        _append(self.events_file, "")
        _append(self.stacks_file, "")
        _append(self._request_file, json.dumps(asdict(request)))

    def request(self) -> Request:
        return Request(**json.loads(_read(self._request_file)))

    def send(self, kind: Kind, text: str = "", code: int = 0) -> None:
        line = json.dumps([kind.value, os.getpid(), time.monotonic(), text, code])
        with suppress(OSError):  # The script may have used up its descriptors.
            _append(self.events_file, line + "\n")

    def receive(self) -> list[Event]:
        """Returns the events that this object has not returned yet."""
        lines = _read(self.events_file, self._read_bytes).split(b"\n")[:-1]
        self._read_bytes += sum(len(line) + 1 for line in lines)
        return [Event(Kind(kind), *rest) for kind, *rest in map(json.loads, lines)]

    def write_result(self, result: Any) -> None:
        _append(f"{self.folder}/result-{os.getpid()}", json.dumps(result))

    def read_result(self, pid: int) -> Any:
        try:
            return json.loads(_read(f"{self.folder}/result-{pid}"))
        except FileNotFoundError:
            return None

    def signal_stop(self) -> int:
        """Ends each `wait_for_stop`, for as long as the returned descriptor is open."""
        return os.open(self._stop_file, os.O_RDWR)

    def wait_for_stop(self) -> None:
        os.close(os.open(self._stop_file, os.O_RDONLY))


def _append(file: str, text: str) -> None:
    """It opens the file each time, since a script may close descriptors that it does not know."""
    with open(file, "ab") as stream:  # noqa: PTH123
        stream.write(text.encode())


def _read(file: str, start: int = 0) -> bytes:
    with open(file, "rb") as stream:  # noqa: PTH123
        stream.seek(start)
        return stream.read()
