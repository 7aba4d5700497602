"""Prepares a Python process of the script, before the script's first line."""

import atexit
import faulthandler
import os
import sys
from typing import Any, NoReturn

from bench_runner.scripts.boot import children
from bench_runner.scripts.boot.channel import DUMP_SIGNAL, VARIABLE, Channel, Kind
from bench_runner.scripts.boot.context import Context, report_crash, reporting_faults
from bench_runner.scripts.boot.imports import when_imported
from bench_runner.scripts.boot.stacks import outwards
from bench_runner.scripts.boot.waiting import InputWatch
from bench_runner.scripts.sandbox.inside.hook import install as install_sandbox
from bench_runner.scripts.trackers.guards import guard_trackers

# A process that these files fork only serves the script, even if it calls a module, as a loader's transform does.
_FORKS_HELPERS = ("/torch/utils/data/", "/torchdata/", "/torch/_inductor/", "/subprocess.py")
_HELPER_PROGRAMS = ("/compile_worker/__main__.py", "/__autotune_main__.py")
_LAUNCHERS = ("/torchrun", "torch.distributed.run", "torch.distributed.launch")


def start() -> None:
    install_sandbox()
    folder = os.environ.get(VARIABLE)
    if folder is None:
        return
    if not os.access(folder, os.W_OK):
        sys.exit("It cannot watch a process on another machine, in a container or of another user.")
    ScriptProcess(Channel(folder)).install()


class ScriptProcess:
    """Gives this process, and each fork of it that may be a rank, an agent of its own."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._request = channel.request()
        self._context: Context | None = None
        self._is_helper = _runs_any(_HELPER_PROGRAMS)
        self._is_launcher = _runs_any(_LAUNCHERS)
        self._exit = os._exit

    def install(self) -> None:
        children.pass_on(self._request.environment | {VARIABLE: self._channel.folder})
        InputWatch(self._channel)
        guard_trackers(self._channel)
        # This works without the GIL, so also where native code hangs.
        faulthandler.register(DUMP_SIGNAL, os.open(self._channel.stacks_file, os.O_WRONLY | os.O_APPEND))
        if self._request.seed is not None:
            _seed_when_imported(self._request.seed)
        when_imported("torch", self._on_torch)
        os.register_at_fork(after_in_child=self._on_fork)
        atexit.register(self._on_exit)
        vars(os)["_exit"] = self._exit_at_once
        self._channel.send(Kind.BOOTED)

    def _on_torch(self, _: object) -> None:
        if self._is_helper:
            return
        self._channel.send(Kind.IMPORTED_TORCH)
        when_imported("torch.utils.data._utils.signal_handling", self._notice_loader_worker)
        self._start_agent()

    def _start_agent(self) -> None:
        with reporting_faults(self._channel):
            self._context = Context(self._channel, self._request)
            if not self._is_launcher:
                self._context.start_agent()

    def _notice_loader_worker(self, signal_handling: Any) -> None:
        """A spawned worker looks like a rank until its loop begins, with this function."""
        set_handlers = signal_handling._set_worker_signal_handlers

        def begin_worker() -> None:
            self._is_helper = True
            if self._context:
                self._context.detach()
                self._context.end()
                self._context = None
            set_handlers()

        signal_handling._set_worker_signal_handlers = begin_worker

    def _on_fork(self) -> None:
        inherited = self._context
        self._context = None
        self._is_launcher = False
        files = [frame.f_code.co_filename for frame in outwards(sys._getframe())]
        if any(part in file for file in files for part in _FORKS_HELPERS):
            self._is_helper = True
        if inherited:
            inherited.detach()
            if not self._is_helper:
                self._start_agent()

    def _on_exit(self) -> None:
        report_crash(self._channel)
        if self._context:
            self._context.end()

    def _exit_at_once(self, status: int) -> NoReturn:
        """A forked rank leaves through `os._exit`, which skips `atexit`."""
        try:
            if self._context:
                if status:
                    self._channel.send(Kind.CRASHED, code=status)
                self._context.end()
        finally:
            self._exit(status)


def _runs_any(programs: tuple[str, ...]) -> bool:
    """Returns whether the interpreter's script, or its module after -m, has one of these endings."""
    return any(word.endswith(programs) for word in sys.orig_argv[-len(sys.argv) :][:1])


def _seed_when_imported(seed: int) -> None:
    when_imported("random", lambda random: random.seed(seed))
    when_imported("numpy.random", lambda random: random.seed(seed % 2**32))
    when_imported("torch", lambda torch: torch.manual_seed(seed))
