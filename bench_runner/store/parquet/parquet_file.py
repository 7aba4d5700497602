"""Reads and writes one of the store's parquet files. Its metadata says which of its rows belong to which sweep."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from bench_runner import __version__
from bench_runner.core.atomic import replacing
from bench_runner.core.columns import Column
from bench_runner.store.json_files import FORMAT
from bench_runner.store.parquet.arrow_tables import Schema, Table, results_schema
from bench_runner.store.parquet.inventory import Stamp

FORMAT_KEY = b"bench_runner.format"
_PARTS_KEY = b"bench_runner.parts"
_REWRITTEN_KEY = b"ARROW:schema"  # Other writers add it, also when they carry our keys over.
_ROW_GROUP_BYTES = 32 * 2**20  # A file is written and copied group by group, so that no store is too large for memory.
_UNIQUE_COLUMNS = ("config", "time_s")  # A dictionary of their values would only cost time.


class UnreadableRows(Exception):
    """A parquet file's data is damaged, or on NFS the file was replaced while it was open."""


@dataclass(frozen=True)
class Part:
    """Where one sweep's rows lie in a file, and which state of its files they were made from."""

    stamp: Stamp
    first: int
    count: int
    damage: list[str]  # a message for each file that was left out


class StoredFile:
    """The file that lies where the store keeps a parquet file. It stays open, since another command may replace it."""

    def __init__(self, path: Path, schema: Schema | None = None) -> None:
        """Without a schema the file is results.parquet, whose metadata names its extra columns."""
        self.path = path
        self.extra_columns: list[Column] = []  # those of plug-ins and swept keys
        self.sweep_ids: set[str] | None = None  # those with rows in it. None unless some release wrote it as it is.
        self.parts: dict[str, Part] | None = None  # None unless this release wrote it as it is
        self._file: Any = None
        self._last_group: tuple[int, Table] | None = None
        with suppress(OSError, pyarrow.ArrowException, KeyError, TypeError, ValueError):
            self._open(schema)

    def _open(self, schema: Schema | None) -> None:
        labels = [field.name for field in schema or () if pyarrow.types.is_dictionary(field.type)]
        self._file = pyarrow.parquet.ParquetFile(self.path, read_dictionary=labels, page_checksum_verification=True)
        metadata = self._file.metadata.metadata
        state = json.loads(metadata[_PARTS_KEY])
        self.extra_columns = [Column(*column) for column in state.get("added", ())]
        parts = {sweep_id: Part(Stamp(*stamp), *rest) for sweep_id, (stamp, *rest) in state["parts"].items()}
        if _REWRITTEN_KEY in metadata or sum(part.count for part in parts.values()) != self._file.metadata.num_rows:
            return
        self.sweep_ids = {sweep_id for sweep_id, part in parts.items() if part.count}
        schema = schema or results_schema(self.extra_columns)
        if state["layout"] == _layout(schema) and self._file.schema_arrow.equals(schema):
            self.parts = parts

    @property
    def stamps(self) -> dict[str, Stamp] | None:
        if self.parts is None:
            return None
        return {sweep_id: part.stamp for sweep_id, part in self.parts.items()}

    def read(self, columns: list[str] | None = None) -> Table:
        try:
            return self._file.read(columns)
        except (OSError, pyarrow.ArrowException) as error:
            raise UnreadableRows from error

    def read_range(self, rows: range) -> Iterator[Table]:
        """These rows, as a table for each row group that has some of them."""
        group_start = 0
        for number in range(self._file.num_row_groups):
            group_stop = group_start + self._file.metadata.row_group(number).num_rows
            start = max(rows.start, group_start)
            stop = min(rows.stop, group_stop)
            if start < stop:
                yield self._row_group(number).slice(start - group_start, stop - start)
            group_start = group_stop

    def _row_group(self, number: int) -> Table:
        if self._last_group is None or self._last_group[0] != number:
            try:
                self._last_group = (number, self._file.read_row_group(number))
            except (OSError, pyarrow.ArrowException) as error:
                raise UnreadableRows from error
        return self._last_group[1]

    def close(self) -> None:
        if self._file:
            self._file.close()


class FileWriter:
    """Writes the rows of one sweep after another, and keeps track of their parts."""

    def __init__(self, writer: pyarrow.parquet.ParquetWriter) -> None:
        self.parts: dict[str, Part] = {}
        self._writer = writer
        self._rows_in_parts = 0
        self._group: list[Table] = []
        self._group_bytes = 0

    def add_rows(self, table: Table) -> None:
        """Small tables are joined, or a store of many small sweeps would have as many row groups."""
        if len(table):
            self._group.append(table)
            self._group_bytes += table.nbytes
        if self._group_bytes > _ROW_GROUP_BYTES:
            self.flush()

    def add_part(self, sweep_id: str, stamp: Stamp, count: int, damage: list[str]) -> None:
        """Says that the next `count` rows are this sweep's."""
        self.parts[sweep_id] = Part(stamp, first=self._rows_in_parts, count=count, damage=damage)
        self._rows_in_parts += count

    def copy(self, earlier: StoredFile, sweep_ids: Iterable[str]) -> None:
        """Adds these sweeps' rows and parts as the earlier file has them."""
        assert earlier.parts is not None
        parts = {sweep_id: earlier.parts[sweep_id] for sweep_id in sweep_ids}
        for rows in row_ranges(parts.values()):
            for table in earlier.read_range(rows):
                self.add_rows(table)
        for sweep_id, part in parts.items():
            self.add_part(sweep_id, part.stamp, part.count, part.damage)

    def flush(self) -> None:
        if self._group:
            self._writer.write_table(pyarrow.concat_tables(self._group).unify_dictionaries())
        self._group = []
        self._group_bytes = 0


@contextmanager
def writing(path: Path, schema: Schema, extra_columns: Collection[Column]) -> Iterator[FileWriter]:
    """Yields the writer of a file that takes the place of `path` at the end, with the metadata of `StoredFile`."""
    options = {
        "store_schema": False,  # or readers would get the labels as categories
        "use_dictionary": [name for name in schema.names if name not in _UNIQUE_COLUMNS],
        "write_statistics": False,
        "write_page_checksum": True,  # or damage would be copied on unnoticed
    }
    with replacing(path) as temporary, pyarrow.parquet.ParquetWriter(temporary, schema, **options) as parquet_writer:
        writer = FileWriter(parquet_writer)
        yield writer
        writer.flush()
        state = {
            "added": [astuple(column) for column in extra_columns],
            "layout": _layout(schema),
            "parts": {sweep_id: astuple(part) for sweep_id, part in writer.parts.items()},
        }
        parquet_writer.add_key_value_metadata({FORMAT_KEY: str(FORMAT), _PARTS_KEY: json.dumps(state)})


def _layout(schema: Schema) -> str:
    """A digest of the release and the columns. Rows are only copied between files that have the same one."""
    return hashlib.sha256(repr((__version__, schema.names, schema.types)).encode()).hexdigest()[:16]


def row_ranges(parts: Iterable[Part]) -> list[range]:
    """The parts' rows, with neighbours joined. Slicing hundreds of columns once for each sweep would take seconds."""
    ranges = [range(0)]
    for part in parts:
        stop = part.first + part.count
        if part.first == ranges[-1].stop:
            ranges[-1] = range(ranges[-1].start, stop)
        else:
            ranges.append(range(part.first, stop))
    return ranges
