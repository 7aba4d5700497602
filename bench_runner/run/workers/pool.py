"""The supervisor's side of the fork server."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Self

import bench_runner
from bench_runner.core.errors import BenchError, UsageError
from bench_runner.devices.spec import CUDA, DeviceKind
from bench_runner.run.workers.client import Client
from bench_runner.run.workers.process import EXIT_WAIT_S, Deadline, Worker

_ANSWER_WAIT_S = 300


def _server_code() -> str:
    """The code that starts the fork server. `-m` would import the current folder's random.py.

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
        "runpy.run_module('bench_runner.run.workers.fork_server', run_name='__main__')"
    )


class WorkerPool:
    """Owns one fork server. Workers keep the environment that it had when it started."""

    def __init__(
        self,
        preloads: Iterable[str] = (),
        start_method: str | None = None,
        python: str | None = None,
        visible_gpus: str | None = None,
        kind: DeviceKind = CUDA,
    ) -> None:
        """`visible_gpus` is the mask for the devices of that `kind`."""
        self.preloads = list(preloads)
        self._environment = dict(os.environ)
        if visible_gpus:
            self._environment[str(kind.mask_variable)] = visible_gpus
        self._is_aborted = False
        self._python = str(Path(python).expanduser()) if python else sys.executable
        if not shutil.which(self._python):
            raise UsageError(f"{python} is not a program. Give the path of a Python, such as ENV/bin/python.")
        # On macOS, system libraries break in a forked child. Under MIG, counting the GPUs initialises CUDA.
        may_fork = sys.platform == "linux" and "MIG-" not in (self.mask_of(CUDA) or "")
        self._start_method = start_method or ("fork" if may_fork else "spawn")
        # If this process is killed, the server removes it.
        self.scratch_dir = Path(tempfile.mkdtemp(prefix="bench-runner-")).resolve()
        self._launch()

    def mask_of(self, kind: DeviceKind) -> str | None:
        """The workers' value of the variable that hides devices of that kind, such as CUDA_VISIBLE_DEVICES."""
        return self._environment.get(kind.mask_variable or "")

    def seeing_only(self, kind: DeviceKind, indices: Iterable[int]) -> "WorkerPool":
        """Another pool like this one, whose workers see only these of its GPUs."""
        mask = self.mask_of(kind)
        names = [mask.split(",")[index].strip() if mask else str(index) for index in indices]
        return WorkerPool(self.preloads, python=self._python, visible_gpus=",".join(names), kind=kind)

    def _launch(self) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._control, server_end = socket.socketpair()
        self._is_ready = False
        with server_end:
            arguments = [str(server_end.fileno()), str(self.scratch_dir), self._start_method, *self.preloads]
            self._server = subprocess.Popen(
                [self._python, "-Puc", _server_code(), *arguments],
                pass_fds=[server_end.fileno()],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                start_new_session=True,  # Ctrl-C goes to the supervisor alone.
            )

    def wait_until_ready(self) -> None:
        """Waits for the server's imports, and starts another server if it has died."""
        if self._is_aborted:
            raise KeyboardInterrupt
        if self._is_ready and self._server.poll() is not None:
            self._end_server()
            self.scratch_dir.mkdir(0o700, exist_ok=True)
            self._launch()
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
            if wait([self._control], EXIT_WAIT_S):
                self._control.recv(1)

    def client(self, log: Path | None = None, deadline: Deadline | None = None) -> Client:
        """A client of one fresh worker. Questions about a device go to one too: the supervisor never touches CUDA."""
        self.wait_until_ready()
        deadline = deadline or Deadline(_ANSWER_WAIT_S)
        return Client([self.start(log, deadline)], deadline)

    def abort(self) -> None:
        """Ends the workers, and makes starting one raise KeyboardInterrupt. Another thread calls it."""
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
            self._server.wait(EXIT_WAIT_S)
        self._output.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
