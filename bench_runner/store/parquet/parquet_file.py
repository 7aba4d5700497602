"""A parquet file that knows which of its rows belong to which sweep, so that its successor can copy them.

After one new run among 100,000, `collect` may take 3 s and 1 GiB. Copying group by group, in a thread for each file,
takes 2.7 s and 0.4 GiB. Without the threads it takes 3.7 s, and with Arrow's `read_table` 4.4 s and 1.0 GiB.
"""

import hashlib
import json
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from bench_runner import __version__
from bench_runner.core.atomic import replacing
from bench_runner.core.columns import Column
from bench_runner.store.json_files import FORMAT
from bench_runner.store.parquet.arrow_tables import results_schema
from bench_runner.store.parquet.inventory import Stamp

FORMAT_KEY, _PARTS_KEY = b"bench_runner.format", b"bench_runner.parts"
_REWRITTEN_KEY = b"ARROW:schema"  # Other writers add it, also when they carry our keys over.
_GROUP_BYTES = 32 * 2**20
_UNIQUE = ("config", "time_s")  # A dictionary of these would only cost time.


class CannotCopy(Exception):
    """The earlier file is damaged, or on NFS was replaced meanwhile."""


@dataclass(frozen=True)
class Part:
    """One sweep's rows."""

    stamp: Stamp
    first: int
    count: int
    damage: list[str]  # what was left out of it


def _layout(schema: Any) -> str:
    return hashlib.sha256(repr((__version__, schema.names, schema.types)).encode()).hexdigest()[:16]


class EarlierFile:
    """It has no parts if it is missing, damaged, edited or another release's."""

    def __init__(self, path: Path, schema: Any = None) -> None:
        """Without a schema it is results.parquet, with whichever columns it says were added."""
        self.path, self.schema = path, schema or results_schema(())
        self.added: list[Column] = []  # the columns of plug-ins and swept keys that the store's rows had
        self.parts: dict[str, Part] | None = None
        self.sweeps: set[str] | None = None  # those with rows in it, if it is as some release wrote it
        self._file: Any = None
        self._group = self._passed = 0
        labels = [field.name for field in self.schema if pyarrow.types.is_dictionary(field.type)]
        with suppress(OSError, pyarrow.ArrowException, KeyError, TypeError, ValueError):
            self._file = pyarrow.parquet.ParquetFile(path, read_dictionary=labels, page_checksum_verification=True)
            state = json.loads(self._file.metadata.metadata[_PARTS_KEY])
            self.added = [Column(*column) for column in state.get("added", ())]
            self.schema = schema or results_schema(self.added)
            parts = {key: Part(Stamp(*stamp), *rest) for key, (stamp, *rest) in state["parts"].items()}
            is_whole = sum(part.count for part in parts.values()) == self._file.metadata.num_rows
            if is_whole and _REWRITTEN_KEY not in self._file.metadata.metadata:
                self.sweeps = {key for key, part in parts.items() if part.count}
                if state["layout"] == _layout(self.schema) and self._file.schema_arrow.equals(self.schema):
                    self.parts = parts
        self._table = self.schema.empty_table()

    def rows(self, first: int, end: int) -> Iterator[Any]:
        """Those rows, in a few tables. It is quickest to ask in the file's order."""
        if first < self._passed:
            self._group, self._passed, self._table = 0, 0, self.schema.empty_table()
        while first < end:
            while first >= self._passed + len(self._table):
                self._passed += len(self._table)
                try:
                    self._table = self._file.read_row_group(self._group, use_threads=False)
                except (OSError, pyarrow.ArrowException) as error:
                    raise CannotCopy from error
                self._group += 1
            yield (piece := self._table.slice(first - self._passed, end - first))
            first += len(piece)

    def read(self, columns: list[str] | None = None) -> Any:
        try:
            return self._file.read(columns)
        except (OSError, pyarrow.ArrowException) as error:
            raise CannotCopy from error

    def close(self) -> None:
        if self._file:
            self._file.close()


class NextFile:
    """Encodes in a thread of its own, while the caller reads records or feeds the other files."""

    def __init__(self, earlier: EarlierFile, writer: Any, thread: ThreadPoolExecutor) -> None:
        self._earlier, self._writer, self._thread = earlier, writer, thread
        self.parts: dict[str, Part] = {}
        self._rows = self._part_start = 0
        self._pieces: list[tuple[Any, range]] = []  # of a table, or with None of the earlier file
        self._held_bytes = 0
        self._writing: Future[None] | None = None

    def add(self, table: Any, rows: range) -> None:
        self._rows += len(rows)
        self._append(table, rows)
        if rows and rows.stop == len(table):
            self._held_bytes += table.get_total_buffer_size()
            if self._held_bytes > _GROUP_BYTES:
                self._hand_over()

    def _append(self, table: Any, rows: range) -> None:
        follows_on = self._pieces and self._pieces[-1][0] is table and self._pieces[-1][1].stop == rows.start
        self._pieces.append((table, range(self._pieces.pop()[1].start if follows_on else rows.start, rows.stop)))

    def end_part(self, key: str, stamp: Stamp, damage: list[str]) -> None:
        self.parts[key] = Part(stamp, self._part_start, self._rows - self._part_start, damage)
        self._part_start = self._rows

    def copy_part(self, key: str) -> None:
        assert self._earlier.parts is not None
        part = self._earlier.parts[key]
        self._append(None, range(part.first, part.first + part.count))
        self._rows += part.count
        self.end_part(key, part.stamp, part.damage)

    def start_closing(self) -> None:
        self._hand_over()

    def close(self, added: Collection[Column]) -> None:
        self._wait()
        state = {
            "added": list(map(astuple, added)),
            "layout": _layout(self._earlier.schema),
            "parts": {key: astuple(part) for key, part in self.parts.items()},
        }
        self._writer.add_key_value_metadata({FORMAT_KEY: str(FORMAT), _PARTS_KEY: json.dumps(state)})

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()

    def _hand_over(self) -> None:
        self._wait()
        self._writing = self._thread.submit(self._write, self._pieces)
        self._pieces, self._held_bytes = [], 0

    def _write(self, pieces: list[tuple[Any, range]]) -> None:
        """Joins small tables, or a store of many small sweeps would have as many row groups."""
        group, group_bytes = [], 0
        for whole, rows in pieces:
            for table in (
                self._earlier.rows(rows.start, rows.stop) if whole is None else [whole[rows.start : rows.stop]]
            ):
                group.append(table)
                if (group_bytes := group_bytes + table.nbytes) > _GROUP_BYTES:
                    self._write_group(group)
                    group, group_bytes = [], 0
        self._write_group(group)

    def _write_group(self, tables: list[Any]) -> None:
        if tables := [table for table in tables if len(table)]:
            self._writer.write_table(pyarrow.concat_tables(tables).unify_dictionaries())


@contextmanager
def next_file(earlier: EarlierFile, added: Collection[Column]) -> Iterator[NextFile]:
    """It takes the earlier file's place at the end."""
    options = {
        "store_schema": False,  # or readers would get the labels as categories
        "use_dictionary": [name for name in earlier.schema.names if name not in _UNIQUE],
        "write_statistics": False,
        "write_page_checksum": True,  # or damage would be copied on unnoticed
    }
    with ExitStack() as stack:
        temporary = stack.enter_context(replacing(earlier.path))
        writer = stack.enter_context(pyarrow.parquet.ParquetWriter(temporary, earlier.schema, **options))
        file = NextFile(earlier, writer, stack.enter_context(ThreadPoolExecutor(1)))
        yield file
        file.close(added)
