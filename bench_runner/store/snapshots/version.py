"""Keeps a local sweep on one version of the user's code.

It runs the files where they are, so that tracebacks name them and what they write stays. Once one is edited, it runs
the snapshot that it began with.
"""

import hashlib
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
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
    """The version of the user's code that one command measures. Its jobs share it, from several threads."""

    def __init__(self, store: Store, note: Callable[[str], None], earlier: Iterable[Row] = ()) -> None:
        """`earlier` are the rows that the sweep has already."""
        self._store = store
        self._note = note
        self._snapshots = Snapshots(store, note)
        self._edited: set[str] = set()  # the ids of the snapshots whose files have been edited since
        self._first_hashes: dict[tuple[CodeKey, str], str] = {}  # of each module, as it first ran
        self._lock = threading.Lock()
        for row in _ok_rows_by_time(earlier):
            self._changed_modules(row["config"], row["source_files"] or {})

    def snapshot_of(self, plain: Tree) -> str | None:
        """Returns the id of the snapshot of an experiment's code. The first call takes it."""
        with self._lock:
            return plain.get("snapshot") or self._snapshots.of(plain)

    def has_code_of(self, plain: Tree, earlier: str | None) -> bool:
        """Returns whether the snapshot `earlier` holds the same files as the one that the experiment has now."""
        current = self.snapshot_of(plain)
        if current == earlier:
            return True
        if not current or not earlier:
            return False
        folder = self._store.snapshots_dir
        try:
            return Snapshot.load(folder, current).files == Snapshot.load(folder, earlier).files
        except DamagedFile:
            return False

    def to_run_from(self, plain: Tree) -> str | None:
        """Returns the snapshot that an experiment must run from, or None while its files are still unedited."""
        snapshot = self.snapshot_of(plain)
        if snapshot is None or plain.get("snapshot"):
            return snapshot
        with self._lock:
            if snapshot in self._edited:
                return snapshot
            file = self._snapshots.edited_file(plain)
            if not file:
                return None
            self._edited.add(snapshot)
            self._note(f"{file} was edited. The sweep goes on with its snapshot of the code as it was.")
            return snapshot

    def warnings(self, plain: Tree, source_files: dict[str, str] | None) -> list[str]:
        """Returns a warning if a row ran other code than earlier rows did.

        That happens with what no snapshot holds, such as an installed package, and in a retry with mended code.
        """
        changed = self._changed_modules(plain, source_files or {})
        if not changed:
            return []
        return [f"Earlier rows of this sweep ran another version of {', '.join(changed)}."]

    def _changed_modules(self, plain: Tree, source_files: dict[str, str]) -> list[str]:
        """Returns the modules whose hash is not the one that they first ran with, and remembers the new modules."""
        key = code_key(plain)
        changed = []
        for module, digest in source_files.items():
            first_digest = self._first_hashes.setdefault((key, module), digest)
            if digest != first_digest:
                changed.append(module)
        return changed


def _ok_rows_by_time(rows: Iterable[Row]) -> list[Row]:
    return sorted((row for row in rows if row["status"] == Status.OK), key=lambda row: row["started_at"])


def as_measured_so_far(
    store: Store, tasks: Sequence[Task], earlier: Iterable[Row], note: Callable[[str], None]
) -> list[Task]:
    """Returns a sweep's remaining tasks, set to run the snapshot of its last good row if the code was edited since."""
    last_snapshots = {code_key(row["config"]): row["snapshot"] for row in _ok_rows_by_time(earlier)}

    @cache
    def was_edited(snapshot: str) -> bool:
        file = _differing_file(store, snapshot)
        if file:
            note(f"{file} was edited, so the rest runs from the sweep's snapshot. --retry runs today's code.")
        return bool(file)

    def with_its_code(task: Task) -> Task:
        plain = task.experiment.plain
        if plain.get("snapshot"):
            return task
        snapshot = last_snapshots.get(code_key(plain))
        if not snapshot or not was_edited(snapshot):
            return task
        return replace(task, experiment=task.experiment.with_unhashed(snapshot=snapshot))

    return [with_its_code(task) for task in tasks]


def _differing_file(store: Store, snapshot_id: str) -> str | None:
    """Returns a file that is no longer as the snapshot has it."""
    try:
        files = Snapshot.load(store.snapshots_dir, snapshot_id).files
    except DamagedFile:  # Then today's code runs, and its rows say if it differs.
        return None
    return next((path for path, digest in files.items() if digest_of(Path(path)) != digest), None)


def digest_of(path: Path) -> str | None:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return None
