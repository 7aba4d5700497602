"""Makes a written folder hold each weight once. Its graphs and its pickles then refer to one file.

Weights are matched by their bytes, so this serves any mode, and any number of programs. It imports no torch.
"""

import hashlib
import json
import mmap
import os
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy

from bench_runner.core.atomic import replacing
from bench_runner.exporting import layout
from bench_runner.exporting.graph_files import GRAPH_SUFFIXES, move_weights
from bench_runner.portable import weights_file
from bench_runner.portable.weights_file import SharedStorage, Span

_ALIGNMENT = 64  # bytes, as of torch's own allocations
_LEAST_BYTES = 256  # A smaller storage stays in its pickle.
_ARCHIVE_SUFFIXES = (".pt", ".pt2")  # of a trace, and of an AOT package
_MOST_SEARCHES = 2000  # A tensor is looked for in an archive that is at most this many times its size.
_ITEM_SIZES = (1, 2, 4, 8)


def share_weights(folder: Path) -> None:
    """Moves the weights of the folder's graphs and pickles into one file, and lists what its programs must find."""
    artifacts = folder / weights_file.ARTIFACTS
    artifacts.mkdir(exist_ok=True)
    pickles = [file for file in layout.pickles_in(folder) if file != folder / layout.SAMPLES]
    file = artifacts / weights_file.WEIGHTS
    with file.open("w+b") as stream, ExitStack() as opened:
        weights = _Weights(file, stream)
        for graph in _files_in(artifacts, GRAPH_SUFFIXES):
            move_weights(graph, weights_file.beside_weights(graph, artifacts), weights.add)
        graphs_bytes = stream.seek(0, os.SEEK_END)
        archives = [_Archive(path, opened) for path in _files_in(artifacts, _ARCHIVE_SUFFIXES) if path not in pickles]
        for pickle in pickles:
            _share_storages(pickle, weights, archives)
    if not file.stat().st_size:
        file.unlink()
    _write_checksums(artifacts, pickles, graphs_bytes)


def _files_in(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    return sorted(file for file in folder.rglob("*") if file.suffix in suffixes and file.is_file())


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


class _Weights:
    """The file of weights while it is written. It takes the same bytes only once."""

    def __init__(self, file: Path, stream: BinaryIO) -> None:
        self.file = file
        self._stream = stream
        self._starts: dict[bytes, int] = {}  # by digest
        self._matrices: dict[int, set[tuple[int, int, int]]] = defaultdict(set)  # start, rows and columns, by length
        self._transposes: dict[bytes, tuple[int, int, int]] = {}  # of the matrices that were looked at, by digest

    def add(self, content: bytes, shape: Sequence[int] = ()) -> int:
        """Returns where the bytes start in the file. `shape` is that of their tensor, if it is known."""
        digest = _digest(content)
        if digest not in self._starts:
            end = self._stream.seek(0, os.SEEK_END)
            self._stream.write(bytes(-end % _ALIGNMENT))
            self._starts[digest] = self._stream.tell()
            self._stream.write(content)
        start = self._starts[digest]
        if content and len(shape) == 2 and len(content) / (shape[0] * shape[1]) in _ITEM_SIZES:
            self._matrices[len(content)].add((start, shape[0], shape[1]))
        return start

    def find(self, content: bytes) -> SharedStorage | None:
        """Returns where the file has these bytes, or the transpose of their matrix. The span's file is absolute."""
        digest = _digest(content)
        if digest in self._starts:
            return SharedStorage(_span(self.file, self._starts[digest], content))
        while digest not in self._transposes and self._matrices[len(content)]:
            start, rows, columns = self._matrices[len(content)].pop()
            items = numpy.frombuffer(self._read(start, len(content)), f"u{len(content) // (rows * columns)}")
            self._transposes[_digest(items.reshape(rows, columns).T.tobytes())] = (start, rows, columns)
        if digest not in self._transposes:
            return None
        start, rows, columns = self._transposes[digest]
        return SharedStorage(_span(self.file, start, self._read(start, len(content))), (rows, columns))

    def _read(self, start: int, length: int) -> bytes:
        self._stream.seek(start)
        return self._stream.read(length)


class _Archive:
    """A trace or an AOT package. It must hold its own weights, so a pickle refers to them there."""

    def __init__(self, file: Path, opened: ExitStack) -> None:
        self._file = file
        with file.open("rb") as stream:
            self._content = opened.enter_context(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
        self._last_start = 0  # The next weight mostly follows.

    def find(self, content: bytes) -> SharedStorage | None:
        if len(self._content) > _MOST_SEARCHES * len(content):
            return None
        start = self._content.find(content, self._last_start)
        if start < 0:
            start = self._content.find(content, 0, self._last_start + len(content))
        if start < 0:
            return None
        self._last_start = start
        return SharedStorage(_span(self._file, start, content))


def _span(file: Path, start: int, content: bytes) -> Span:
    return Span(str(file), start, len(content), zlib.crc32(content))


def _share_storages(pickle: Path, weights: _Weights, archives: Sequence[_Archive]) -> None:
    """Rewrites a pickle's archive with a list of where its storages lie, in place of them."""

    def place_of(content: bytes) -> SharedStorage:
        for find in (weights.find, *(archive.find for archive in archives)):
            found = find(content)
            if found:
                return found
        return SharedStorage(_span(weights.file, weights.add(content), content))

    shared: dict[str, SharedStorage] = {}
    with replacing(pickle) as temporary, zipfile.ZipFile(pickle) as old, zipfile.ZipFile(temporary, "w") as new:
        for name in old.namelist():
            top, _, member = name.partition("/")
            content = old.read(name)
            if not member.startswith("data/") or len(content) < _LEAST_BYTES:
                new.writestr(zipfile.ZipInfo(name), content)
                continue
            span, transposed = place_of(content)
            span = span._replace(file=Path(os.path.relpath(span.file, pickle.parent)).as_posix())
            shared[member.removeprefix("data/")] = SharedStorage(span, transposed)
        new.writestr(zipfile.ZipInfo(f"{top}/{weights_file.SHARED_STORAGES}"), json.dumps(shared))


def _write_checksums(artifacts: Path, pickles: Sequence[Path], graphs_bytes: int) -> None:
    """Lists all that the programs read. A pickle is checked when it is read, with the weights that only it needs."""

    def spans() -> Iterator[Span]:
        for file in sorted(filter(Path.is_file, artifacts.rglob("*"))):
            length = file.stat().st_size
            if file == artifacts / weights_file.WEIGHTS:
                length = graphs_bytes
            if file.with_suffix(".pt") not in pickles:
                yield Span(file.relative_to(artifacts).as_posix(), 0, length, weights_file.crc32_of(file, 0, length))

    listed = json.dumps(list(spans()))
    (artifacts / weights_file.CHECKSUMS).write_text(listed)
    for folder in sorted(filter(Path.is_dir, artifacts.rglob("*")), reverse=True):
        if not any(folder.iterdir()):
            folder.rmdir()
