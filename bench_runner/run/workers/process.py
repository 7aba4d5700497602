"""One worker process, as its supervisor sees it. The supervisor sleeps while the worker measures."""

import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from bench_runner import protocol
from bench_runner.core import units
from bench_runner.protocol import HOST_WAS_SHORT, Message
from bench_runner.status import Cause, Status

EXIT_WAIT_S = 60  # A process inside a GPU driver call can take a while to die.
_SIGNAL_WAIT_S = 0.5
_SIGNAL_HINTS = {
    "SIGKILL": " The system does that when it runs out of memory, or a job passes its memory limit.",
    "SIGBUS": " That often means that shared memory (/dev/shm) is full.",
}


class WorkerFailed(Exception):
    """A worker did not answer a request. It holds the status, error and cause for the row."""

    def __init__(self, status: Status, message: str, cause: Cause | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.cause = cause


class Deadline:
    """A time limit that started when this was made."""

    def __init__(self, limit_s: float | None) -> None:
        self.limit_s = limit_s
        self._start = time.monotonic()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._start

    @property
    def left_s(self) -> float | None:
        if self.limit_s is None:
            return None
        return max(0.0, self.limit_s - self.elapsed_s)


class Worker:
    """One fresh process. Closing it ends the process and all that it started."""

    def __init__(self, channel: Connection, lifeline: socket.socket, deadline: Deadline) -> None:
        self._channel = channel
        self._lifeline = lifeline
        self._deadline = deadline
        self._lifeline.settimeout(EXIT_WAIT_S)
        self.on_progress: Callable[[str], None] = lambda text: None
        self.pid = self._read_number()
        # What to wait on for a reply. The lifeline too, since a dead worker's child may hold the channel open.
        self.ends: list[Connection | socket.socket] = [channel, lifeline]

    def send(self, request: Message) -> None:
        with suppress(OSError):  # If it has died, the lifeline says how.
            protocol.send(self._channel, request)

    def receive(self) -> Any:
        """Waits for the next reply, and passes on any progress before it. Raises WorkerFailed."""
        with suppress(EOFError):
            while self._channel in self._ready():
                reply = protocol.receive(self._channel)
                if "status" in reply:
                    cause = Cause(reply["cause"]) if reply["cause"] else None
                    raise WorkerFailed(Status(reply["status"]), reply["error"], cause)
                if "value" in reply:
                    return reply["value"]
                self.on_progress(reply["progress"])
        raise self._failure_after_death()

    def _failure_after_death(self) -> WorkerFailed:
        code = self._read_number()
        if code is not None and code < HOST_WAS_SHORT:
            held = units.size((HOST_WAS_SHORT - code) * 2**20)
            return WorkerFailed(
                Status.OOM, f"The host's memory ran short, so the worker was ended at {held}. Its log shows where."
            )
        if code is None or code < 0:
            time.sleep(_SIGNAL_WAIT_S)  # If this process is signalled too, the experiment is not to blame.
        cause = Cause.KILLED if code == -signal.SIGKILL else None
        return WorkerFailed(Status.CRASHED, _describe_exit(code), cause)

    def _ready(self) -> list[Any]:
        ready = wait(self.ends, self._deadline.left_s)
        if not ready:
            raise WorkerFailed(Status.TIMEOUT, f"It did not finish within timeout_s={self._deadline.limit_s:g}.")
        return ready

    def _read_number(self) -> int | None:
        """The next number on the lifeline: first the process id, then the exit code. None if the server is gone."""
        try:
            data = self._lifeline.recv(4)
        except OSError:
            return None
        if data:
            return int.from_bytes(data, signed=True)
        return None

    def close(self) -> None:
        with self._lifeline, self._channel:
            with suppress(OSError):
                self._lifeline.shutdown(socket.SHUT_WR)
            self._read_number()  # The next worker starts only once this one has given its memory back.


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "The worker was lost with its fork server, which was killed."
    if code >= 0:
        return f"The worker exited with code {code} before it had finished."
    if -code not in list(signal.Signals):
        return f"The worker was killed by signal {-code}."
    name = signal.Signals(-code).name
    return f"The worker was killed by {name}.{_SIGNAL_HINTS.get(name, '')}"
