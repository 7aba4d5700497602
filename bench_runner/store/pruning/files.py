"""Lists a store's files by kind, and removes one. Neither follows a link."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath

from bench_runner.store.json_files import DamagedFile, names_in
from bench_runner.store.record import Record
from bench_runner.store.store import STORE_FOLDERS, Store


class Kind(StrEnum):
    LOGS = "logs"
    TRACES = "traces"
    PROGRAMS = "programs"
    SNAPSHOTS = "snapshots"
    RESULTS = "results"  # records, configs, plans, comparisons and parquet files
    MODULES = "modules"
    EXPORTS = "exports"
    PROFILES = "profiles"
    CACHES = "caches"  # allocations and digests, without which work is done again
    OTHER = "other"  # what a model wrote, and whatever else lies in the store's folders


_ID = r"\d{8}-\d{6}-[0-9a-f]{6}"
_SWEEP = rf"(?P<sweep>{_ID})"
_RUN = rf"xps/(?P<signature>[0-9a-f]{{12}})/runs/(?P<run>{_SWEEP}\.\d+\.\d+)"
_BESIDE_A_RECORD = re.compile(rf"{_RUN}\.[^/]+")
_PARQUET_FILE = re.compile(r"(results|samples|telemetry|comparisons)\.parquet(\.kept-.*)?")
# By the path within the store. The first match counts.
_KINDS = {
    re.compile(rf"{_RUN}\.log"): Kind.LOGS,
    re.compile(rf"sweeps/{_SWEEP}/slurm/\d+/\d+(_\d+)?_\d+_log\.(out|err)"): Kind.LOGS,
    re.compile(rf"comparisons/{_ID}\.log"): Kind.LOGS,
    re.compile(r"snapshots/[0-9a-f]{12}\.zip"): Kind.SNAPSHOTS,
    re.compile(r"xps/[^/]+/(config\.yaml|runs/[^/.]+\.\d+\.\d+\.json)|sweeps/.+|comparisons/[^/]+\.json"): Kind.RESULTS,
    _PARQUET_FILE: Kind.RESULTS,
    re.compile(r"modules/.+"): Kind.MODULES,
    re.compile(r"exports/.+"): Kind.EXPORTS,
    re.compile(r"profiles/.+"): Kind.PROFILES,
    re.compile(rf"\.digests/.+|{_RUN}\.[^/]+\.allocations\.gz"): Kind.CACHES,
}
_KINDS_BY_COLUMN = {"trace": Kind.TRACES, "artifact": Kind.PROGRAMS}


@dataclass(frozen=True)
class StoreFile:
    """A regular file of the store, as it was when it was listed."""

    path: str  # within the store
    kind: Kind
    status: os.stat_result
    sweep_id: str | None = None  # of the sweep that wrote it, if it is a log, a trace or a program

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


def list_files(store: Store) -> list[StoreFile]:
    """The parquet files, and the files in the store's own folders. `output_dir` may hold other things too."""
    named_by_record = lru_cache(16)(partial(_named_by_record, store))
    files = []
    for path, status in _walk(store):
        kind = Kind.OTHER
        sweep_id = None
        for pattern, its_kind in _KINDS.items():
            if match := pattern.fullmatch(path):
                kind = its_kind
                sweep_id = match.groupdict().get("sweep")
                break
        if kind is Kind.OTHER and (match := _BESIDE_A_RECORD.fullmatch(path)):
            kind = named_by_record(match["signature"], match["run"]).get(path.rpartition("/")[2], Kind.OTHER)
            sweep_id = match["sweep"]
        files.append(StoreFile(path, kind, status, sweep_id))
    return files


def _walk(store: Store) -> Iterator[tuple[str, os.stat_result]]:
    for name in filter(_PARQUET_FILE.fullmatch, names_in(store.root)):
        yield from _if_regular(name, str(store.root / name))
    for top in STORE_FOLDERS:
        # Another command may remove a folder meanwhile, and another user's may be closed.
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            for folder, subfolders, names, descriptor in os.fwalk(store.root / top):
                subfolders.sort()
                within = Path(folder).relative_to(store.root)
                for name in sorted(names):
                    yield from _if_regular(f"{within}/{name}", name, descriptor)


def _if_regular(path: str, name: str, folder: int | None = None) -> Iterator[tuple[str, os.stat_result]]:
    with suppress(FileNotFoundError, PermissionError):
        status = os.lstat(name, dir_fd=folder)
        if stat.S_ISREG(status.st_mode):
            yield path, status


def _named_by_record(store: Store, signature: str, run_id: str) -> dict[str, Kind]:
    """The traces and programs that a run says it wrote, by file name. A file that only looks like one is the user's."""
    try:
        results = Record.load(store.record_path(signature, run_id)).results
        return {
            PurePosixPath(result.values[column]).name: kind
            for result in results
            for column, kind in _KINDS_BY_COLUMN.items()
            if result.values.get(column)
        }
    except (DamagedFile, TypeError, AttributeError):
        return {}


def remove(store: Store, file: StoreFile) -> bool:
    """Removes the file, unless it is gone or was used since it was listed. Returns whether it did. Raises OSError."""
    *folders, name = file.path.split("/")
    with ExitStack() as stack, suppress(FileNotFoundError):
        descriptor = os.open(store.root, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, descriptor)
        for folder in folders:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=descriptor)
            stack.callback(os.close, descriptor)
        status = os.lstat(name, dir_fd=descriptor)
        if os.path.samestat(status, file.status) and status.st_mtime_ns == file.status.st_mtime_ns:
            os.unlink(name, dir_fd=descriptor)
            return True
    return False
