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
from bench_runner.store.snapshots.source_files import stamp
from bench_runner.store.store import Store

_MOST_LINKS_IN_A_FOLDER = 2000


class UnpackedSnapshot:
    """An unpacked snapshot: a copy of the file tree below `top`, where all but the snapshot's files are links.

    The links lead to the originals, so `../data` and a path from `__file__` lead where they did.
    """

    def __init__(self, snapshot: Snapshot, top: Path) -> None:
        self.snapshot = snapshot
        self.top = top
        snapshot.extract(top)
        self._link_the_rest()
        self._stamps = dict(self._stamp_files())

    def path_of(self, path: Path) -> Path:
        """Returns where an absolute path lies in this copy."""
        return self.top / path.relative_to("/")

    def relocate(self, plain: Tree) -> Tree:
        """Returns the config with its code and its working folder taken from this copy."""
        relocated: Tree = tree.copy(plain)
        for key in keys_of(plain).having(Role.FUNCTION):
            file, _, name = split_target(tree.get(plain, key) or "")
            if file:
                tree.put(relocated, key, f"{self.path_of(file)}:{name}")
        for key in ("model.root", "workdir"):
            folder = tree.get(plain, key)
            if not folder:
                continue
            copy = self.path_of(Path(folder).resolve())
            if copy.is_dir():
                tree.put(relocated, key, str(copy))
        sections = tree.get(plain, "baseline.sections")
        if sections:
            original = self.relocate(with_first_values(plain))
            relocated["baseline"]["sections"] = {key: original[key] for key in sections}
        return relocated

    def keep_written(self, folder: Path) -> bool:
        """Copies the files that were written here since the last call into a folder. Returns whether there were any.

        They keep their paths below the folder that all of the snapshot's have in common.
        """
        written = [file for file, current in self._stamp_files() if self._stamps.get(file) != current]
        common_folder = self.path_of(Path(os.path.commonpath(list(self.snapshot.left_out) or ["/"])))
        for file in written:
            base = common_folder if file.is_relative_to(common_folder) else self.top
            copy = folder / file.relative_to(base)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
            self._stamps[file] = stamp(str(file))
        return bool(written)

    def checkout_columns(self, plain: Tree) -> Figures:
        """Returns the git columns that the config's code had when the snapshot was taken."""
        path = code_path(plain).resolve()
        for folder in (path, *path.parents):
            if str(folder) in self.snapshot.checkouts:
                return self.snapshot.checkouts[str(folder)]
        return {}

    def warnings(self, plain: Tree) -> list[str]:
        """Returns a warning if files that are only linked, such as weights, have changed since the snapshot."""
        pinned = {str(Path(path).resolve()) for path in files_by_content(plain).values()}
        watched = self.snapshot.watched
        changed = [path for path in watched if path not in pinned and stamp(path) != watched[path]]
        if not changed:
            return []
        files = changed[0]
        if len(changed) > 1:
            files += f" and {len(changed) - 1} more"
        return [f"{files} changed after the snapshot, which holds no copy. Does the model read it?"]

    def _link_the_rest(self) -> None:
        """Links what the snapshot left out of its folders, and all that lies in the folders above them."""
        left_out = {Path(folder): names for folder, names in self.snapshot.left_out.items()}
        above = {parent for folder in left_out for parent in folder.parents} - set(left_out)
        for folder in (*above, *left_out):
            self.path_of(folder).mkdir(parents=True, exist_ok=True)
        for (
            checkout
        ) in self.snapshot.checkouts:  # `.git` marks the folder to import from, also if the original is gone.
            if not Path(checkout, ".git").exists():
                self.path_of(Path(checkout, ".git")).touch()
        for folder, names in left_out.items():
            link_entries(folder, self.path_of(folder), names)
        for folder in above:
            link_entries(folder, self.path_of(folder))

    def _stamp_files(self) -> Iterator[tuple[Path, list[int] | None]]:
        """Yields each file of this copy that is no link and no bytecode, with its stamp."""
        for folder, _, names in os.walk(self.top):
            if Path(folder).name == "__pycache__":
                continue
            for name in names:
                file = Path(folder, name)
                if not file.is_symlink() and file.is_file():
                    yield file, stamp(str(file))


def link_entries(folder: Path, copy: Path, names: list[str] | None = None) -> None:
    """Links those entries of a folder that its copy lacks: of the named ones, or else of all."""
    if names is None:
        names = _names_in(folder)
    for name in names:
        with suppress(FileExistsError):
            (copy / name).symlink_to(folder / name)


def _names_in(folder: Path) -> list[str]:
    with suppress(OSError), os.scandir(folder) as scan:
        return [entry.name for entry in islice(scan, _MOST_LINKS_IN_A_FOLDER)]
    return []


class UnpackedSnapshots:
    """Unpacks each snapshot once, on this machine's own disk, and removes them all at the end of its `with`."""

    def __init__(self, store: Store, scratch_dir: Path) -> None:
        self._store = store
        self._scratch_dir = scratch_dir
        self._top: Path | None = None
        self._unpacked: dict[str, UnpackedSnapshot] = {}

    def of(self, snapshot_id: str | None) -> UnpackedSnapshot | None:
        """Returns a snapshot unpacked, or None for no snapshot."""
        if not snapshot_id:
            return None
        if snapshot_id not in self._unpacked:
            if self._top is None:
                self._top = Path(tempfile.mkdtemp(prefix="code-", dir=self._scratch_dir))
            snapshot = Snapshot.load(self._store.snapshots_dir, snapshot_id)
            self._unpacked[snapshot_id] = UnpackedSnapshot(snapshot, self._top / snapshot_id)
        return self._unpacked[snapshot_id]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._top:
            shutil.rmtree(self._top, ignore_errors=True)  # removes links, and never follows one


def config_to_run(plain: Tree, unpacked: UnpackedSnapshot | None) -> Config:
    """Returns the typed config, with its code taken from the unpacked snapshot if there is one."""
    if unpacked:
        plain = unpacked.relocate(plain)
    return validate(plain)


def git_columns(plain: Tree, unpacked: UnpackedSnapshot | None) -> Figures:
    """Returns the git columns of the code that runs: the snapshot's, or else today's."""
    if unpacked:
        return unpacked.checkout_columns(plain)
    return describe_checkout(code_path(plain))
