"""Keeps a local sweep on one version of the user's code.

It runs the files where they are, so that tracebacks name them and what they write stays. Once one is edited, it runs
the snapshot that it began with.
"""

import hashlib
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from bench_runner.core.row import Row
from bench_runner.core.tree import Tree
from bench_runner.status import Status
from bench_runner.store.json_files import DamagedFile
from bench_runner.store.snapshots.snapshot import Snapshot
from bench_runner.store.snapshots.taking import CodeKey, Snapshots, code_key
from bench_runner.store.store import Store
from bench_runner.store.task import Task


class CodeVersion:
    """The jobs of one command share it."""

    def __init__(self, store: Store, note: Callable[[str], None], earlier: Iterable[Row] = ()) -> None:
        """`earlier` are the rows that the sweep has already."""
        self._store, self._snapshots, self._note = store, Snapshots(store, note), note
        self._edited: set[str] = set()  # the ids of snapshots
        self._hashes: dict[tuple[CodeKey, str], str] = {}  # of each module, as it first ran
        self._lock = threading.Lock()
        for row in _measured(earlier):
            self.warnings(row["config"], row["source_files"])

    def snapshot_of(self, plain: Tree) -> str | None:
        """The first call takes it."""
        with self._lock:
            return plain.get("snapshot") or self._snapshots.of(plain)

    def has_code_of(self, plain: Tree, earlier: str | None) -> bool:
        """Whether that snapshot has today's files."""
        if (own := self.snapshot_of(plain)) == earlier or not (own and earlier):
            return own == earlier
        try:
            files = [Snapshot.load(self._store.snapshots_dir, one).files for one in (own, earlier)]
        except DamagedFile:
            return False
        return files[0] == files[1]

    def to_run_from(self, plain: Tree) -> str | None:
        """The snapshot, unless the files are still as it has them."""
        snapshot = self.snapshot_of(plain)
        if snapshot is None or plain.get("snapshot"):
            return snapshot
        with self._lock:
            if snapshot not in self._edited and (file := self._snapshots.edited_file(plain)):
                self._edited.add(snapshot)
                self._note(f"{file} was edited. The sweep goes on with its snapshot of the code as it was.")
            return snapshot if snapshot in self._edited else None

    def warnings(self, plain: Tree, source_files: dict[str, str] | None) -> list[str]:
        """For what no snapshot holds, such as an installed package, and for a retry with mended code."""
        key, hashes = code_key(plain), (source_files or {}).items()
        changed = [name for name, digest in hashes if self._hashes.setdefault((key, name), digest) != digest]
        return [f"Earlier rows of this sweep ran another version of {', '.join(changed)}."] if changed else []


def _measured(rows: Iterable[Row]) -> list[Row]:
    return sorted((row for row in rows if row["status"] == Status.OK), key=lambda row: row["started_at"])


def as_measured_so_far(
    store: Store, tasks: Sequence[Task], earlier: Iterable[Row], note: Callable[[str], None]
) -> list[Task]:
    """A sweep's remaining tasks, set to run the snapshot of its last good row if the code has been edited since."""
    last = {code_key(row["config"]): row["snapshot"] for row in _measured(earlier)}
    needed: dict[str | None, bool] = {None: False}
    kept = []
    for task in tasks:
        plain = task.experiment.plain
        snapshot = None if plain.get("snapshot") else last.get(code_key(plain))
        if snapshot and snapshot not in needed:
            needed[snapshot] = bool(file := _differing_file(store, snapshot))
            if file:
                note(f"{file} was edited, so the rest runs from the sweep's snapshot. --retry runs today's code.")
        frozen = task.experiment.with_unhashed(snapshot=snapshot)
        kept.append(replace(task, experiment=frozen) if needed[snapshot] else task)
    return kept


def _differing_file(store: Store, snapshot_id: str) -> str | None:
    try:
        files = Snapshot.load(store.snapshots_dir, snapshot_id).files
    except DamagedFile:  # Then today's code runs, and its rows say if it differs.
        return None
    return next((path for path, digest in files.items() if _digest(Path(path)) != digest), None)


def _digest(path: Path) -> str | None:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return None
