"""The fork server: imports the heavy libraries once, then forks a fresh worker on request.

It never runs a tensor operation or touches CUDA, since either breaks a forked child. Unlike
multiprocessing's server it does not import the user's main script, and it ends every worker, with
all that the worker started, as soon as its supervisor hangs up or dies.

A request on the control socket is one byte, with three descriptors: the worker's end of its channel, a lifeline and
its log. One byte acknowledges it. On the lifeline the server sends the worker's process id and later its exit code.
Shutting the lifeline's other end kills the worker.

Once no worker is left, the next is forked ahead, while the supervisor saves its result and nothing is being timed.
"""

import gc
import importlib
import os
import selectors
import shutil
import signal
import socket
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from bench_runner.devices import nvml
from bench_runner.portable.usage_statistics import switch_off_usage_statistics
from bench_runner.protocol import HOST_WAS_SHORT
from bench_runner.run.workers.host_guard import HostGuard
from bench_runner.run.workers.log_limit import keep_within_limit
from bench_runner.run.workers.process_tree import adopt_orphans, die_with_parent, kill_children, kill_group

_SERVE = "bench_runner.measure.serve"  # a worker's main loop
# torch._dynamo, because the first optimizer step imports it, which takes over a second.
PRELOADS = ("torch", "torch._dynamo", "numpy.random", _SERVE)
_PACKAGE_PRELOADS = (
    "benchmarks.inference",
    "benchmarks.train",
    "benchmarks.track",
    "benchmarks.loader",
    "benchmarks.validate",
    "devices.cpu",
    "devices.cuda",
    "models.sources.custom.build",
    "models.sources.builtin.build",
)
_OPTIONAL_PRELOADS = ("torch.profiler._cupti_monitor",)  # which some releases import when a profile starts
_LOG_LOOK_S = 0.25
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


@contextmanager
def _nvml_answering_for_cuda() -> Iterator[None]:
    """Has NVML answer questions about the GPUs, for which CUDA would otherwise start.

    Libraries ask on import whether there is a GPU, and torchao asks which.
    """
    cuda: Any = importlib.import_module("torch.cuda")
    ask_cuda = cuda.get_device_capability
    was_set = _NVML_CHECK in os.environ

    def capability(device: object = None) -> Any:
        return (not cuda.is_initialized() and nvml.common_capability()) or ask_cuda(device)

    os.environ.setdefault(_NVML_CHECK, "1")
    cuda.get_device_capability = capability
    yield
    cuda.get_device_capability = ask_cuda
    if not was_set:
        del os.environ[_NVML_CHECK]


def preload(modules: Iterable[str]) -> None:
    """Imports what every worker needs, and those of the optional `modules` that import."""
    gc.disable()  # Imports make little garbage, and looking for it takes a fifth of their time.
    with _nvml_answering_for_cuda():
        for name in (*PRELOADS, *(f"bench_runner.{module}" for module in _PACKAGE_PRELOADS)):
            importlib.import_module(name)
        sys.modules["bench_runner.measure.session"].build_schemas()
        for name in (*_OPTIONAL_PRELOADS, *modules):
            with suppress(Exception):  # The worker that needs it will report the error.
                importlib.import_module(name)
    gc.freeze()  # Or each worker's collector would walk, and so copy, all of these objects.
    gc.enable()


class _Forked(NamedTuple):
    """A worker that waits for its channel and its log."""

    pid: int
    line: socket.socket  # on which it waits


class ForkServer:
    """Serves the supervisor's requests for workers, and watches those that run."""

    def __init__(self, control: socket.socket, may_fork: bool) -> None:
        self._control = control
        self._may_fork = may_fork
        self._lifelines: dict[int, socket.socket] = {}
        self._logs: dict[int, int] = {}
        self._spare: _Forked | None = None
        self._guard = HostGuard()
        self._signals, self._signals_in = socket.socketpair()
        self._signals_in.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(control, selectors.EVENT_READ)
        self._selector.register(self._signals, selectors.EVENT_READ)

    def run(self) -> None:
        adopt_orphans()
        signal.set_wakeup_fd(self._signals_in.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        try:
            self._control.sendall(b"r")
            while True:
                wait_s = None
                if self._lifelines:
                    wait_s = min(_LOG_LOOK_S, self._guard.look(self._lifelines))
                ready = self._selector.select(wait_s)
                for log in self._logs.values():
                    keep_within_limit(log)
                if ready and not self._handle(ready[0][0]):
                    break
        except ConnectionError:
            pass
        finally:
            kill_children(spared=set())

    def _handle(self, key: selectors.SelectorKey) -> bool:
        """Handles a request, a child's end or a shut lifeline. Returns False once the supervisor has hung up."""
        if key.fileobj is self._control:
            request, descriptors, _, _ = socket.recv_fds(self._control, 1, 3)
            if not request:
                return False
            self._start(*descriptors)
            self._control.sendall(b"a")
        elif key.fileobj is self._signals:
            self._signals.recv(4096)
            self._reap()
        else:
            self._selector.unregister(key.fileobj)
            kill_group(key.data)
        return True

    def _start(self, channel: int, lifeline: int, log: int) -> None:
        pid, line = self._living_spare() or self._fork(channel, lifeline, log)
        self._spare = None
        with line, suppress(ConnectionError):  # If it has just been killed, its exit code says so.
            socket.send_fds(line, [b"w"], [channel, log])
            if not self._may_fork:  # macOS may drop a descriptor that its sender closes before it is received.
                line.recv(1)
        os.close(channel)
        self._logs[pid] = log
        self._lifelines[pid] = socket.socket(fileno=lifeline)
        self._selector.register(self._lifelines[pid], selectors.EVENT_READ, pid)
        self._tell(self._lifelines[pid], pid)

    def _living_spare(self) -> _Forked | None:
        if self._spare and os.waitpid(self._spare.pid, os.WNOHANG)[0]:
            self._spare.line.close()
            self._spare = None
        return self._spare

    def _fork(self, *to_close: int) -> _Forked:
        """Forks a worker. `to_close` are descriptors that it inherits and must not keep."""
        server_end, worker_end = socket.socketpair()
        pid = os.fork()
        if pid == 0:
            server_end.close()
            self._become_worker(worker_end, to_close)
        worker_end.close()
        return _Forked(pid, server_end)

    def _reap(self) -> None:
        """Clears up after each worker that has ended, and sends its exit code."""
        for pid in list(self._lifelines):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if not ended:
                continue
            with self._lifelines.pop(pid) as lifeline:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)
                kill_children(spared=set(self._lifelines))
                keep_within_limit(self._logs[pid])
                os.close(self._logs.pop(pid))
                with suppress(KeyError):
                    self._selector.unregister(lifeline)
                held_bytes = self._guard.stopped.pop(pid, None)
                if held_bytes:
                    self._tell(lifeline, HOST_WAS_SHORT - held_bytes // 2**20)
                else:
                    self._tell(lifeline, os.waitstatus_to_exitcode(status))
            if not self._lifelines and self._may_fork:
                self._spare = self._fork()

    @staticmethod
    def _tell(lifeline: socket.socket, number: int) -> None:
        with suppress(ConnectionError):
            lifeline.sendall(number.to_bytes(4, signed=True))

    def _become_worker(self, line: socket.socket, to_close: Iterable[int]) -> NoReturn:
        try:
            os.setsid()
            die_with_parent()
            adopt_orphans()
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            for inherited in (self._control, self._signals, self._signals_in, *self._lifelines.values()):
                inherited.close()
            self._selector.close()
            for descriptor in (*to_close, *self._logs.values()):
                os.close(descriptor)
            with line:
                channel, log = socket.recv_fds(line, 1, 2)[1]
            os.dup2(log, 1)
            os.dup2(log, 2)
            os.close(log)
            # Where NVML cannot count the GPUs, a library that counts them on import has initialised CUDA.
            needs_spawning = not self._may_fork or sys.modules["torch"].cuda._is_in_bad_fork()
            os.set_inheritable(channel, needs_spawning)
            if needs_spawning:
                path = [*sys.path, str(Path(__file__).parents[3])]
                code = f"import sys; sys.path[:] = {path!r}; from {_SERVE} import serve; serve({channel})"
                os.execv(sys.executable, [sys.executable, "-Puc", code])
            sys.modules[_SERVE].serve(channel)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)


def main(descriptor: str, scratch_dir: str, start_method: str, *modules: str) -> None:
    control = socket.socket(fileno=int(descriptor))
    switch_off_usage_statistics()
    may_fork = start_method == "fork"
    if may_fork:
        preload(modules)
    ForkServer(control, may_fork).run()
    # The supervisor has hung up, and may be dead. After any other end it still needs the folder.
    shutil.rmtree(scratch_dir, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # Tearing torch down would take half a second.
