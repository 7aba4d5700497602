"""The supervisor's side of the fork server and its workers. It sleeps while a worker measures."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self

import bench_runner
from bench_runner.errors import BenchError, UsageError
from bench_runner.status import Status
from bench_runner.worker import protocol

_EXIT_WAIT_S = 60  # A process inside a GPU driver call can take a while to die.
_OWN_SIGNAL_WAIT_S = 0.5
_SIGNAL_HINTS = {
    "SIGKILL": " The system does that when it runs out of memory, or a job passes its memory limit.",
    "SIGBUS": " That often means that shared memory (/dev/shm) is full.",
}


class WorkerFailed(Exception):
    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status


class Deadline:
    def __init__(self, limit_s: float | None) -> None:
        self.limit_s = limit_s
        self._start = time.monotonic()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._start

    @property
    def left_s(self) -> float | None:
        return None if self.limit_s is None else max(0.0, self.limit_s - self.elapsed_s)


class Worker:
    """One fresh process. Closing it ends the process and all that it started."""

    def __init__(self, channel: Connection, lifeline: socket.socket, deadline: Deadline) -> None:
        self._channel = channel
        self._lifeline = lifeline
        self._deadline = deadline
        self._lifeline.settimeout(_EXIT_WAIT_S)
        self.pid = self._read_number()
        self.pids = [self.pid]
        # What to wait on for a reply. The lifeline too, since a dead worker's child may hold the channel open.
        self.ends: list[Connection | socket.socket] = [channel, lifeline]

    def call(self, op: str, **arguments: Any) -> Any:
        self.send(op, **arguments)
        return self.receive()

    def call_each(self, op: str, **arguments: Any) -> list[Any]:
        return [self.call(op, **arguments)]

    def send(self, op: str, **arguments: Any) -> None:
        with suppress(OSError):  # If it has died, the lifeline says how.
            protocol.send(self._channel, {"op": op, **arguments})

    def receive(self) -> Any:
        ready = wait(self.ends, self._deadline.left_s)
        if not ready:
            raise WorkerFailed(Status.TIMEOUT, f"It did not finish within timeout_s={self._deadline.limit_s:g}.")
        if self._channel in ready:
            with suppress(EOFError):
                reply = protocol.receive(self._channel)
                if "status" in reply:
                    raise WorkerFailed(Status(reply["status"]), reply["error"])
                return reply["value"]
        code = self._read_number()
        if code is None or code < 0:
            time.sleep(_OWN_SIGNAL_WAIT_S)  # If this process is signalled too, the experiment is not to blame.
        raise WorkerFailed(Status.CRASHED, _describe_exit(code))

    def _read_number(self) -> int | None:
        try:
            data = self._lifeline.recv(4)
        except OSError:
            return None
        return int.from_bytes(data, signed=True) if data else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lifeline, self._channel:
            with suppress(OSError):
                self._lifeline.shutdown(socket.SHUT_WR)
            self._read_number()  # The next worker starts only once this one has given its memory back.


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "The worker was lost with its fork server, which was killed."
    if code >= 0:
        return f"The worker exited with code {code} before it had finished."
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    return f"The worker was killed by {name}.{_SIGNAL_HINTS.get(name, '')}"


def _server_code() -> str:
    """Not `-m`, which would import the current folder's random.py.

    Another Python needs its own torch. What else it lacks it borrows from this one, if their versions agree.
    """
    package_parent = str(Path(bench_runner.__file__).parents[1])
    borrowed = [folder for folder in sys.path if Path(folder).name in ("site-packages", "dist-packages")]
    return (
        "import importlib.util, runpy, sys\n"
        "importlib.util.find_spec('torch') or sys.exit('torch is not installed there.')\n"
        f"sys.path += {borrowed!r} if sys.version_info[:2] == {sys.version_info[:2]!r} else []\n"
        # By its own path, so that both ends speak one protocol even if that Python has another release.
        f"sys.path.insert(0, {package_parent!r}); import bench_runner; del sys.path[0]\n"
        "runpy.run_module('bench_runner.worker.fork_server', run_name='__main__')"
    )


class WorkerPool:
    """Owns one fork server. Workers keep the environment that it had when it started."""

    def __init__(
        self,
        preloads: Iterable[str] | None = (),
        start_method: str | None = None,
        python: str | None = None,
        visible_gpus: str | None = None,
    ) -> None:
        """With `preloads=None`, the server imports torch and then waits for `preload`."""
        self.visible_gpus = visible_gpus or os.environ.get("CUDA_VISIBLE_DEVICES")
        self._environment = os.environ | ({"CUDA_VISIBLE_DEVICES": visible_gpus} if visible_gpus else {})
        self._is_aborted = False
        self._python = str(Path(python).expanduser()) if python else sys.executable
        if not shutil.which(self._python):
            raise UsageError(f"{python} is not a program. Give the path of a Python, such as ENV/bin/python.")
        # On macOS, system libraries break in a forked child. Under MIG, counting the GPUs initialises CUDA.
        may_fork = sys.platform == "linux" and "MIG-" not in (self.visible_gpus or "")
        self._start_method = start_method or ("fork" if may_fork else "spawn")
        # If this process is killed, the server removes it.
        self.scratch_dir = Path(tempfile.mkdtemp(prefix="bench-runner-")).resolve()
        self._launch()
        if preloads is not None:
            self.preload(preloads)

    def seeing_only(self, indices: Iterable[int]) -> "WorkerPool":
        """Another like it, for which these of its GPUs are cuda:0 and so on."""
        masks = self.visible_gpus.split(",") if self.visible_gpus else None
        visible = ",".join(masks[index].strip() if masks else str(index) for index in indices)
        return WorkerPool(self.preloads, python=self._python, visible_gpus=visible)

    def preload(self, modules: Iterable[str]) -> None:
        self.preloads = list(modules)
        with suppress(ConnectionError):  # Waiting for it says why it died.
            self._control.sendall(" ".join(self.preloads).encode() + b"\n")

    def _launch(self) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._control, theirs = socket.socketpair()
        self._is_ready = False
        with theirs:
            self._server = subprocess.Popen(
                [self._python, "-Puc", _server_code(), str(theirs.fileno()), str(self.scratch_dir), self._start_method],
                pass_fds=[theirs.fileno()],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                start_new_session=True,  # Ctrl-C goes to the supervisor alone.
            )

    def wait_until_ready(self) -> None:
        if self._is_aborted:
            raise KeyboardInterrupt
        if self._is_ready and self._server.poll() is not None:
            self._end_server()
            self.scratch_dir.mkdir(0o700, exist_ok=True)
            self._launch()
            self.preload(self.preloads)
        if not self._is_ready and not self._hears_ready():
            self._server.wait()
            self._output.seek(0)
            cause = self._output.read().decode(errors="replace").strip().splitlines() or ["it was killed"]
            raise BenchError(f"Cannot start workers with {self._python}: {cause[-1]}")
        self._is_ready = True

    def _hears_ready(self) -> bool:
        try:
            return bool(self._control.recv(1))
        except ConnectionError:  # It died with a message unread.
            return False

    def start(self, log: Path | None, deadline: Deadline) -> Worker:
        self.wait_until_ready()
        channel, worker_channel = socket.socketpair()
        lifeline, server_lifeline = socket.socketpair()
        with worker_channel, server_lifeline:
            self.hand_over(worker_channel, server_lifeline, log)
        return Worker(Connection(channel.detach()), lifeline, deadline)

    def hand_over(self, channel: socket.socket, lifeline: socket.socket, log: Path | None) -> None:
        """Has the server start a worker on these ends of its two connections."""
        with (log or Path(os.devnull)).open("a+b", buffering=0) as file, suppress(ConnectionError):
            socket.send_fds(self._control, [b"w"], [channel.fileno(), lifeline.fileno(), file.fileno()])
            # macOS may drop a descriptor that its sender closes before it is received.
            if wait([self._control], _EXIT_WAIT_S):
                self._control.recv(1)

    def ask(self, op: str, **arguments: Any) -> Any:
        """One question to a worker of its own, so that the supervisor never touches CUDA."""
        self.wait_until_ready()
        with self.start(None, Deadline(300)) as worker:
            return worker.call(op, **arguments)

    def abort(self) -> None:
        """For another thread to call: ends the workers, and makes starting one raise KeyboardInterrupt."""
        self._is_aborted = True
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._end_server()
        shutil.rmtree(self.scratch_dir, ignore_errors=True)

    def _end_server(self) -> None:
        self._control.close()
        if not self._is_ready:
            self._server.kill()
        with suppress(subprocess.TimeoutExpired):
            self._server.wait(_EXIT_WAIT_S)
        self._output.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
