"""A script's standard input, output and error."""

import fcntl
import functools
import os
import select
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from bench_runner.core import units
from bench_runner.core.errors import BenchError

HEAD_BYTES = 64 * 2**20  # of each output that is kept
TAIL_BYTES = 2**18
MOST_INPUT_BYTES = 2**30
_PIPE_BYTES = 2**20
_STDIN = 0


def _pipe() -> tuple[int, int]:
    """Returns a pipe so large that the script need not wait for a supervisor that seldom wakes."""
    reader, writer = os.pipe()
    with suppress(AttributeError, OSError):  # Only Linux has it.
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return reader, writer


class Output:
    """Keeps the start and the end of what the script writes to one stream."""

    def __init__(self) -> None:
        self._reader, self.descriptor = _pipe()
        os.set_blocking(self._reader, False)
        self._head = bytearray()
        self._tail = b""
        self._total_bytes = 0

    def pump(self) -> int:
        """Takes what has been written, and returns how many bytes that was."""
        try:
            data = os.read(self._reader, _PIPE_BYTES)
        except BlockingIOError:
            return 0
        self._head += data[: HEAD_BYTES - len(self._head)]
        self._tail = (self._tail + data)[-TAIL_BYTES:]
        self._total_bytes += len(data)
        return len(data)

    def tail(self) -> str:
        return self._tail.decode(errors="replace")

    def save(self, file: Path) -> Path:
        beyond_head = self._total_bytes - len(self._head)
        with file.open("wb") as stream:
            stream.write(self._head)
            if beyond_head > TAIL_BYTES:
                stream.write(b"\n[...]\n")
            if beyond_head:
                stream.write(self._tail[-beyond_head:])
        return file

    def close(self) -> None:
        os.close(self._reader)
        os.close(self.descriptor)


class Input:
    """Standard input that needs no feeding. `descriptor` is the script's."""

    may_come = False  # whether a script that waits may yet get input
    has_come = False

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def pump(self) -> int:
        """Passes on what input there is, and returns how many bytes that was."""
        return 0

    def close(self) -> None:
        os.close(self.descriptor)


class _FileInput(Input):
    """A redirected file, which is rewound for the next run."""

    def __init__(self) -> None:
        super().__init__(os.dup(_STDIN))
        self._start = os.lseek(self.descriptor, 0, os.SEEK_CUR)

    def close(self) -> None:
        os.lseek(self.descriptor, self._start, os.SEEK_SET)
        super().close()


class _NoInput(Input):
    """Stands in for a terminal at which nobody types."""

    def __init__(self) -> None:
        reader, self._writer = os.pipe()
        super().__init__(reader)

    def close(self) -> None:
        os.close(self._writer)
        super().close()


class _Spool:
    """All that has been read so far of the pipe into bench-runner."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.size_bytes = 0
        self.has_ended = False

    def read(self, start: int) -> bytes:
        """Returns some of the input from there on, and never waits."""
        if start == self.size_bytes and not self.has_ended and any(select.select([_STDIN], [], [], 0)):
            data = os.read(_STDIN, _PIPE_BYTES)
            self.has_ended = not data
            self.size_bytes += self._file.write(data)
        if self.size_bytes > MOST_INPUT_BYTES:
            raise BenchError(
                f"More than {units.size(MOST_INPUT_BYTES)} of input is piped in, which is too much to keep for each "
                "run of the script. Redirect a file instead: < FILE"
            )
        return os.pread(self._file.fileno(), _PIPE_BYTES, start)


@functools.cache
def _spool_of(device: int, inode: int) -> _Spool:
    return _Spool()


class _PipedInput(Input):
    """Gives each run the same input, from its start."""

    may_come = True

    def __init__(self, spool: _Spool) -> None:
        reader, writer = _pipe()
        super().__init__(reader)
        os.set_blocking(writer, False)
        self._writer = os.fdopen(writer, "wb", buffering=0)
        self._spool = spool
        self._sent_bytes = 0

    def pump(self) -> int:
        if self._writer.closed or not any(select.select([], [self._writer], [], 0)):
            return 0
        count = self._writer.write(self._spool.read(self._sent_bytes)) or 0
        self._sent_bytes += count
        self.has_come = self._sent_bytes > 0
        if self._spool.has_ended and self._sent_bytes == self._spool.size_bytes:
            self._writer.close()
        return count

    def close(self) -> None:
        self._writer.close()
        super().close()


def open_input() -> Input:
    """Returns what the script reads in place of bench-runner's own standard input."""
    try:
        status = os.fstat(_STDIN)
    except OSError:
        return Input(os.open(os.devnull, os.O_RDONLY))
    if os.isatty(_STDIN):
        return _NoInput()
    if stat.S_ISREG(status.st_mode):
        return _FileInput()
    if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
        return _PipedInput(_spool_of(status.st_dev, status.st_ino))
    return Input(os.dup(_STDIN))


class Streams:
    def __init__(self) -> None:
        self.stdin = open_input()
        self.stdout = Output()
        self.stderr = Output()
        self._all = (self.stdin, self.stdout, self.stderr)
        self.descriptors = [stream.descriptor for stream in self._all]

    def pump(self) -> int:
        """Moves what is ready, and returns how many bytes that was."""
        return sum(stream.pump() for stream in self._all)

    def close(self) -> None:
        for stream in self._all:
            stream.close()
