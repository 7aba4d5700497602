"""Finds and checks an export's weights, which its graphs and its saved module share. This module imports no torch."""

import json
import zlib
from pathlib import Path
from typing import NamedTuple

ARTIFACTS = "artifacts"
WEIGHTS = "weights.bin"  # in that folder
CHECKSUMS = "checksums.json"  # beside it: the spans that the programs read
SHARED_STORAGES = "shared_storages.json"  # in a pickle's archive: where the storages lie that it lacks

_BLOCK_BYTES = 2**18


class DamagedExport(OSError):
    """A file of the export is missing, or is not the one that was proven."""

    def __init__(self, file: Path, fault: str) -> None:
        super().__init__(f"{file} {fault}. Copy the export's whole folder again, or export again.")


class Span(NamedTuple):
    """Some bytes in one of an export's files."""

    file: str  # relative to the folder of the file that lists the span
    start: int
    length: int
    crc32: int

    def check(self, folder: Path) -> None:
        """Raises DamagedExport unless the bytes are there, as they were written."""
        file = folder / self.file
        if not file.is_file():
            raise DamagedExport(file, "is missing")
        if file.stat().st_size < self.start + self.length:
            raise DamagedExport(file, "is cut short")
        if crc32_of(file, self.start, self.length) != self.crc32:
            raise DamagedExport(file, "is damaged, or belongs to another export")


class SharedStorage(NamedTuple):
    """Where the bytes of a pickled tensor lie."""

    span: Span
    transposed: tuple[int, int] | None = None  # the shape of the span's matrix, if the tensor is its transpose


def crc32_of(file: Path, start: int, length: int) -> int:
    """Returns the checksum of some bytes of a file. It reads them in blocks, so they never count as memory."""
    crc32 = 0
    with file.open("rb") as stream:
        stream.seek(start)
        for done in range(0, length, _BLOCK_BYTES):
            crc32 = zlib.crc32(stream.read(min(_BLOCK_BYTES, length - done)), crc32)
    return crc32


def check(export: Path) -> None:
    """Raises DamagedExport unless all that the export's programs read is as it was proven."""
    file = export / ARTIFACTS / CHECKSUMS
    try:
        spans = [Span(*fields) for fields in json.loads(file.read_bytes())]
    except FileNotFoundError:
        raise DamagedExport(file, "is missing") from None
    except (ValueError, TypeError):
        raise DamagedExport(file, "is damaged") from None
    for span in spans:
        span.check(file.parent)


def beside_weights(file: Path, artifacts: Path) -> Path:
    """Returns where a graph lies in a finished export. The runtimes read weights only from a graph's own folder."""
    return artifacts / "-".join(file.relative_to(artifacts).parts)


def graph(file: Path) -> Path:
    """Returns the path to open for a graph that a program wrote as `file`."""
    if file.exists():
        return file
    for folder in file.parents:
        if folder.name == ARTIFACTS and beside_weights(file, folder).exists():
            return beside_weights(file, folder)
    raise DamagedExport(file, "is missing")


def data_of(file: Path) -> str:
    """Returns the file of weights that OpenVINO is to read a graph with. An ONNX file names its own."""
    if file.suffix != ".xml":
        return ""
    if file.with_suffix(".bin").exists():
        return str(file.with_suffix(".bin"))
    return str(file.with_name(WEIGHTS))
