"""The process that owns a script's processes and its scratch folder, and removes both even if bench-runner is killed.

It is in a session of its own, so neither Ctrl-C nor a closed terminal reaches the script.
"""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from bench_runner.run.workers.process_tree import adopt_orphans, is_running, kill_at_once
from bench_runner.scripts.sandbox.scratch import remove_folder, remove_outside_folders

SANDBOX_FOLDER = "sandbox"  # in the scratch folder
# These processes remove shared memory once their clients are dead.
_CLEANERS = (".resource_tracker import main", "torch_shm_manager")
_CLEANING_LIMIT_S = 3.0
_DYING_LIMIT_S = 30.0
_EXITED = b"exited\n"
_KILLED = b"killed\n"


class Keeper:
    """The supervisor's end. `streams` are the descriptors of the script's standard input, output and error."""

    def __init__(self, streams: Sequence[int]) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="bench-runner-")).resolve()
        path = [str(Path(__file__).parents[2]), *filter(None, sys.path)]
        code = f"import sys; sys.path[:] = {path!r}; from {__name__} import main; main(*sys.argv[1:])"
        self._process = subprocess.Popen(
            [sys.executable, "-IS", "-c", code, str(self.scratch), *map(str, streams)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            pass_fds=streams,
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._orders = self._process.stdin
        self._replies = self._process.stdout

    def launch(self, words: Sequence[str], folder: Path, environment: Mapping[str, str]) -> None:
        order = {"args": list(words), "cwd": str(folder), "env": dict(environment)}
        self._orders.write(json.dumps(order).encode() + b"\n")

    def has_exited(self) -> bool:
        """Returns whether the launched process, or the keeper itself, has ended."""
        return any(select.select([self._replies], [], [], 0))

    def processes(self) -> list[psutil.Process]:
        """Returns all that were launched and still run, with parents first."""
        try:
            return list(filter(is_running, psutil.Process(self._process.pid).children(recursive=True)))
        except psutil.Error:
            return []

    def kill_all(self) -> None:
        """Returns when no process of the script is left."""
        with suppress(BrokenPipeError):
            self._orders.write(b"\n")
        while self._replies.readline() not in (_KILLED, b""):
            pass

    def close(self) -> None:
        """Kills what still runs, and removes the scratch folder."""
        self._orders.close()
        self._process.wait()
        self._replies.close()


def main(scratch: str, *streams: str) -> None:
    """Launches what the first line of its input says, kills it at the second, and cleans up when the input ends."""
    adopt_orphans()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, _exit_once)
    try:
        order = sys.stdin.readline()
        if order.strip():
            _launch(order, [int(stream) for stream in streams])
            sys.stdin.readline()
        _kill_all()
        _reply(_KILLED)
        sys.stdin.read()
    finally:
        _kill_all()
        remove_outside_folders(Path(scratch, SANDBOX_FOLDER))
        remove_folder(Path(scratch))


def _exit_once(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_IGN)
    sys.exit(1)


def _reply(line: bytes) -> None:
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), line)


def _launch(order: str, streams: Sequence[int]) -> None:
    stdin, stdout, stderr = streams
    process = subprocess.Popen(**json.loads(order), stdin=stdin, stdout=stdout, stderr=stderr)
    for stream in streams:
        os.close(stream)
    threading.Thread(target=_reap, args=[process], daemon=True).start()


def _reap(launched: subprocess.Popen[bytes]) -> None:
    """Waits for the launched process, and for the orphans that this one adopts."""
    with suppress(ChildProcessError):
        while True:
            pid, _ = os.wait()
            if pid == launched.pid:
                _reply(_EXITED)


def _kill_all() -> None:
    killed = kill_at_once(is_spared=_is_cleaner)
    _wait_for(killed, _DYING_LIMIT_S)
    _wait_for(psutil.Process().children(recursive=True), _CLEANING_LIMIT_S)
    _wait_for(kill_at_once(is_spared=lambda _: False), _DYING_LIMIT_S)
    for process in killed:
        for file in Path("/dev/shm").glob(f"torch_{process.pid}_*"):  # that it was just sharing
            with suppress(OSError):
                file.unlink()


def _is_cleaner(process: psutil.Process) -> bool:
    try:
        return any(name in word for word in process.cmdline() for name in _CLEANERS)
    except psutil.Error:
        return False


def _wait_for(processes: Iterable[psutil.Process], limit_s: float) -> None:
    deadline_s = time.monotonic() + limit_s
    for process in processes:
        while is_running(process) and time.monotonic() < deadline_s:
            time.sleep(0.005)
