"""Decides which of a store's logs, traces, saved programs and snapshots can go, and removes them."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from bench_runner.store.json_files import DamagedFile, names_in
from bench_runner.store.pruning.files import Kind, StoreFile, list_files, remove
from bench_runner.store.pruning.references import files_in_configs, unnamed_snapshots
from bench_runner.store.snapshots.snapshot import Snapshot
from bench_runner.store.store import Store
from bench_runner.store.submission import Activity
from bench_runner.store.sweep import Sweep

_NAMED_BY_ROWS = (Kind.TRACES, Kind.PROGRAMS)
_REMOVABLE_KINDS = (Kind.LOGS, Kind.SNAPSHOTS, *_NAMED_BY_ROWS)
# A snapshot is taken before its sweep exists, and a comparison holds no claim. Only their age says that they are idle.
_PERHAPS_IN_USE_S = 24 * 3600
_LARGEST_LISTED = 5


class Reason(StrEnum):
    """Why a file stays, though others of its kind may go."""

    NEEDED = "needed"  # by a result, a signature or a plan
    IN_USE = "in_use"  # by a command or a job, or perhaps so
    RECENT = "recent"
    NOT_YOURS = "not_yours"


@dataclass
class Pruning:
    """A store's files, and what became of them."""

    files: list[StoreFile]
    removable: list[StoreFile] = field(default_factory=list)  # once `is_done`, those that were removed
    spared: dict[Reason, list[StoreFile]] = field(default_factory=lambda: {reason: [] for reason in Reason})
    is_done: bool = False
    errors: list[str] = field(default_factory=list)  # one for each file that could not be removed

    @property
    def has_changed_rows(self) -> bool:
        return self.is_done and any(file.kind in _NAMED_BY_ROWS for file in self.removable)

    def as_json(self) -> dict[str, Any]:
        kinds = {}
        for kind in Kind:
            removable = _totals((file for file in self.removable if file.kind is kind), prefix="removable_")
            kinds[kind.value] = _totals(file for file in self.files if file.kind is kind) | removable
        largest = sorted(self.files, key=lambda file: -file.status.st_size)[:_LARGEST_LISTED]
        return {
            "removed": self.is_done,
            **_totals(self.files),
            **_totals(self.removable, prefix="removable_"),
            "kinds": kinds,
            "spared": {reason.value: _totals(files) for reason, files in self.spared.items()},
            "largest": [_described(file) for file in largest],
            "removable": [_described(file) for file in self.removable],
            "errors": self.errors,
        }


def _totals(files: Iterable[StoreFile], prefix: str = "") -> dict[str, int]:
    sizes = [file.status.st_size for file in files]
    return {f"{prefix}files": len(sizes), f"{prefix}bytes": sum(sizes)}


def _described(file: StoreFile) -> dict[str, Any]:
    return {"path": file.path, "kind": file.kind.value, "bytes": file.status.st_size}


def prune(store: Store, older_than_s: float | None, removes: bool) -> Pruning:
    """Finds the files that nothing needs, and with `removes` removes them. The parquet files are not updated."""
    store.check_exists()
    # In this order, a sweep that starts meanwhile is either seen at work, or has written none of the listed files.
    pruning = Pruning(list_files(store))
    at_work = _AtWork.find(store)

    candidates = [file for file in pruning.files if _may_go(store, file)]
    needed = _needed(store, candidates)
    now = time.time()
    for file in candidates:
        age_s = now - file.status.st_mtime
        if file.path in needed:
            pruning.spared[Reason.NEEDED].append(file)
        elif file.status.st_uid != os.geteuid():
            pruning.spared[Reason.NOT_YOURS].append(file)
        elif older_than_s is not None and age_s < older_than_s:
            pruning.spared[Reason.RECENT].append(file)
        elif at_work.may_use(file, age_s):
            pruning.spared[Reason.IN_USE].append(file)
        else:
            pruning.removable.append(file)
    if removes:
        _remove_all(store, pruning)
    return pruning


def _may_go(store: Store, file: StoreFile) -> bool:
    if file.kind is Kind.SNAPSHOTS:
        try:
            Snapshot.load(store.snapshots_dir, file.name.removesuffix(".zip"))
        except DamagedFile:  # It may be anyone's zip file.
            return False
    return file.kind in _REMOVABLE_KINDS


@dataclass
class _AtWork:
    """The sweeps that are running or queued. One whose state cannot be read counts as running."""

    sweep_ids: set[str] = field(default_factory=set)
    may_hold_snapshots: bool = False  # that no file names yet

    @classmethod
    def find(cls, store: Store) -> "_AtWork":
        at_work = cls()
        for sweep_id in names_in(store.sweeps_dir):
            folder = store.sweeps_dir / sweep_id
            try:
                if "sweep.json" not in names_in(folder):  # It has not begun, or never did.
                    continue
                activity = Activity.of(Sweep.load(folder))
            except (DamagedFile, OSError) as error:
                store.notices.append(f"Cannot tell whether sweep {sweep_id} is running, so its files stay: {error}")
                activity = Activity(is_claimed=True, jobs=[])
            if activity.is_live:
                at_work.sweep_ids.add(sweep_id)
            at_work.may_hold_snapshots |= activity.holds_every_position
        return at_work

    def may_use(self, file: StoreFile, age_s: float) -> bool:
        if file.sweep_id:
            return file.sweep_id in self.sweep_ids
        return age_s < _PERHAPS_IN_USE_S or (file.kind is Kind.SNAPSHOTS and self.may_hold_snapshots)


def _needed(store: Store, files: list[StoreFile]) -> set[str]:
    """The paths of the snapshots and programs that something refers to. In doubt, that is all of them."""
    snapshots = {file.name.removesuffix(".zip"): file.path for file in files if file.kind is Kind.SNAPSHOTS}
    programs = {os.path.realpath(store.root / file.path): file.path for file in files if file.kind is Kind.PROGRAMS}
    needed = {*snapshots.values(), *programs.values()}
    try:
        if snapshots:
            needed -= {snapshots[snapshot_id] for snapshot_id in unnamed_snapshots(store, set(snapshots))}
        if programs:
            needed -= {programs[path] for path in programs.keys() - files_in_configs(store)}
    except (DamagedFile, OSError) as error:
        store.notices.append(f"Cannot tell which snapshots and programs are needed, so they stay: {error}")
    return needed


def _remove_all(store: Store, pruning: Pruning) -> None:
    removed = []
    try:
        for file in pruning.removable:
            try:
                if remove(store, file):
                    removed.append(file)
            except OSError as error:
                pruning.errors.append(f"Cannot remove {store.root / file.path}: {error.strerror}.")
    finally:
        # Their rows now have a warning. A newer plan makes the next update of the parquet files read them again.
        for sweep_id in {file.sweep_id for file in removed if file.kind in _NAMED_BY_ROWS}:
            with suppress(OSError):
                os.utime(store.sweeps_dir / str(sweep_id) / "plan.json", follow_symlinks=False)
    pruning.removable = removed
    pruning.is_done = True
