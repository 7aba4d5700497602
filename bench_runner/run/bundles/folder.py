"""Unpacks a bundle into the colleague's store, and makes snapshots of its code there."""

import hashlib
import os
import re
import shutil
from itertools import count
from pathlib import PurePosixPath

from bench_runner.core import units
from bench_runner.core.atomic import CannotWrite, new_folder, refusing_unwritable
from bench_runner.core.errors import UsageError
from bench_runner.run.bundles.archive import Archive
from bench_runner.run.bundles.manifest import MANIFEST, PackedCode
from bench_runner.store.snapshots.snapshot import Snapshot
from bench_runner.store.snapshots.source_files import SourceFiles
from bench_runner.store.store import Store

_ENDS_A_STRING = re.compile(r"""["'\\{}\n]""")


class BundleFolder:
    """A bundle's files in a store. A folder whose files were edited stays as it is, and another is made."""

    def __init__(self, store: Store, archive: Archive) -> None:
        self._store = store
        self._archive = archive
        self._manifest = archive.manifest
        self._absolute_paths = {
            name: paths for code in self._manifest.code for name, paths in code.absolute_paths.items()
        }
        for number in count(1):
            self.path = store.bundles_dir / (archive.id if number == 1 else f"{archive.id}-{number}")
            if not self.path.exists():
                self._unpack()
                break
            if self._is_whole():
                break

    def snapshot_of(self, code: PackedCode) -> str:
        """Saves one version of the code as a snapshot of the store, and returns its id."""
        sources = SourceFiles()
        sources.contents = {str(self.path / name): self._content_of(name) for name in code.files}
        names = [*self._manifest.files, *self._manifest.left_out, *code.links]
        entries: dict[str, set[str]] = {folder: set() for folder in code.folders}
        for name in set(names).difference(code.files):
            for path in (PurePosixPath(name), *PurePosixPath(name).parents):
                if str(path.parent) in entries and str(path) not in entries:
                    entries[str(path.parent)].add(path.name)
        sources.left_out = {str(self.path / folder): sorted(names) for folder, names in entries.items()}
        checkouts = {str(self.path / name): columns for name, columns in code.checkouts.items()}
        return Snapshot.save(self._store.snapshots_dir, sources, checkouts).id

    def _content_of(self, name: str) -> bytes:
        """Returns a text file, with each path of the sender's that it spells replaced by the one here."""
        content = self._archive.read(name)
        paths = self._absolute_paths.get(name)
        if not paths:
            return content
        if _ENDS_A_STRING.search(str(self.path)):
            raise UsageError(f"{self.path} cannot be written into {name}. Choose an output_dir with a plainer path.")
        longest_first = "|".join(map(re.escape, sorted(paths, key=len, reverse=True)))
        text = content.decode(errors="surrogateescape")
        text = re.sub(
            rf"(?<![\w./~}}-])(?:{longest_first})(?![\w.-])", lambda old: f"{self.path}/{paths[old[0]]}", text
        )
        return text.encode(errors="surrogateescape")

    def _unpack(self) -> None:
        with refusing_unwritable():
            try:
                self._write_files()
            except CannotWrite:
                if not self._is_whole():  # Or else another command has unpacked it meanwhile.
                    raise

    def _write_files(self) -> None:
        with new_folder(self.path) as folder:
            self._store.hide_from_git()
            if self._archive.size_bytes > shutil.disk_usage(folder).free:
                needed = units.size(self._archive.size_bytes)
                raise UsageError(f"{self._archive.path} needs {needed} in {self._store.root}, which has no room.")
            # Without this mark, the code would count as a part of whichever checkout the store lies in.
            (folder / ".git").touch()
            for name in (MANIFEST, *self._manifest.files):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                if name in self._absolute_paths:
                    (folder / name).write_bytes(self._content_of(name))
                else:
                    self._archive.extract(name, folder / name)
            for code in self._manifest.code:
                for name in code.folders:
                    (folder / name).mkdir(parents=True, exist_ok=True)
                for link, target in code.links.items():
                    (folder / link).symlink_to(os.path.relpath(folder / target, (folder / link).parent))

    def _is_whole(self) -> bool:
        for name, packed in self._manifest.files.items():
            expected = packed.sha256
            if name in self._absolute_paths:
                expected = hashlib.sha256(self._content_of(name)).hexdigest()
            if not (self.path / name).is_file():
                return False
            with (self.path / name).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != expected:
                    return False
        return True
