"""Unpacks a snapshot for workers to run from."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Self

from bench_runner.config.config import Config
from bench_runner.config.keys import files_by_content, keys_of
from bench_runner.config.roles import Role
from bench_runner.config.validation import validate
from bench_runner.config.variants import with_first_values
from bench_runner.core import tree
from bench_runner.core.columns import Figures
from bench_runner.core.targets import split_target
from bench_runner.core.tree import Tree
from bench_runner.store.snapshots.checkout import code_path, describe_checkout
from bench_runner.store.snapshots.snapshot import Snapshot
from bench_runner.store.snapshots.survey import stamp
from bench_runner.store.store import Store

_MOST_NEIGHBOURS = 2000


class Mirror:
    """A copy of the file tree, in which the snapshot's files are real and all else links to the original.

    So `../data` and a path from `__file__` lead where they did.
    """

    def __init__(self, snapshot: Snapshot, top: Path) -> None:
        self.snapshot, self.top = snapshot, top
        snapshot.extract(top)
        covered = {Path(folder): names for folder, names in snapshot.left_out.items()}
        above = {parent for folder in covered for parent in folder.parents} - set(covered)
        for folder in (*above, *covered):
            self.twin(folder).mkdir(parents=True, exist_ok=True)
        for checkout in snapshot.checkouts:  # marks the folder to import from, also if the original is gone
            if not Path(checkout, ".git").exists():
                self.twin(Path(checkout, ".git")).touch()
        for folder in (*covered, *above):
            link_entries(folder, self.twin(folder), covered.get(folder))
        self._stamps = dict(self._own_files())

    def keep_written(self, folder: Path) -> bool:
        """Copies there what has been written since the last call, as it lies below the snapshot's common folder."""
        written = [file for file, now in self._own_files() if self._stamps.get(file) != now]
        root = self.twin(Path(os.path.commonpath(list(self.snapshot.left_out) or ["/"])))
        for file in written:
            copy = folder / file.relative_to(root if file.is_relative_to(root) else self.top)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
            self._stamps[file] = stamp(str(file))
        return bool(written)

    def _own_files(self) -> Iterator[tuple[Path, list[int] | None]]:
        for folder, _, names in os.walk(self.top):
            for file in (Path(folder, name) for name in names if Path(folder).name != "__pycache__"):
                if not file.is_symlink() and file.is_file():
                    yield file, stamp(str(file))

    def twin(self, path: Path) -> Path:
        return self.top / path.relative_to("/")

    def relocate(self, plain: Tree) -> Tree:
        """The config with its code and its working folder taken from here."""
        moved: Tree = tree.copy(plain)
        for key in keys_of(plain).having(Role.FUNCTION):
            file, _, name = split_target(tree.get(plain, key) or "")
            if file:
                tree.put(moved, key, f"{self.twin(file)}:{name}")
        for key in ("model.root", "workdir"):
            if (folder := tree.get(plain, key)) and (twin := self.twin(Path(folder).resolve())).is_dir():
                tree.put(moved, key, str(twin))
        if sections := tree.get(plain, "baseline.sections"):
            original = self.relocate(with_first_values(plain))
            moved["baseline"]["sections"] = {key: original[key] for key in sections}
        return moved

    def checkout_columns(self, plain: Tree) -> Figures:
        path, checkouts = code_path(plain).resolve(), self.snapshot.checkouts
        return next((checkouts[str(top)] for top in (path, *path.parents) if str(top) in checkouts), {})

    def warnings(self, plain: Tree) -> list[str]:
        pinned = {str(Path(path).resolve()) for path in files_by_content(plain).values()}
        watched = self.snapshot.watched.items()
        changed = [path for path, before in watched if path not in pinned and stamp(path) != before]
        more = f" and {len(changed) - 1} more" if len(changed) > 1 else ""
        return [
            f"{path}{more} changed after the snapshot, which holds no copy. Does the model read it?"
            for path in changed[:1]
        ]


def link_entries(folder: Path, twin: Path, names: list[str] | None = None) -> None:
    """Those that the twin lacks, of the named ones or else of all."""
    for name in _names_in(folder) if names is None else names:
        with suppress(FileExistsError):
            (twin / name).symlink_to(folder / name)


def _names_in(folder: Path) -> list[str]:
    with suppress(OSError), os.scandir(folder) as listing:
        return [entry.name for entry in islice(listing, _MOST_NEIGHBOURS)]
    return []


class Mirrors:
    """Unpacks each snapshot once, on this machine's own disk."""

    def __init__(self, store: Store, scratch_dir: Path) -> None:
        self._store, self._scratch_dir = store, scratch_dir
        self._top: Path | None = None
        self._unpacked: dict[str, Mirror] = {}

    def of(self, snapshot_id: str | None) -> Mirror | None:
        if not snapshot_id:
            return None
        if snapshot_id not in self._unpacked:
            self._top = self._top or Path(tempfile.mkdtemp(prefix="code-", dir=self._scratch_dir))
            snapshot = Snapshot.load(self._store.snapshots_dir, snapshot_id)
            self._unpacked[snapshot_id] = Mirror(snapshot, self._top / snapshot_id)
        return self._unpacked[snapshot_id]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._top:
            shutil.rmtree(self._top, ignore_errors=True)  # removes links, and never follows one


def config_to_run(plain: Tree, mirror: Mirror | None) -> Config:
    return validate(mirror.relocate(plain) if mirror else plain)


def git_columns(plain: Tree, mirror: Mirror | None) -> Figures:
    """Of the code that runs: the snapshot's, or else today's."""
    return mirror.checkout_columns(plain) if mirror else describe_checkout(code_path(plain))
