"""Packs one version of the user's code: its snapshot, the files that it names, and modules from elsewhere."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from bench_runner.config.environment import map_text
from bench_runner.config.keys import files_by_content
from bench_runner.core.row import Row
from bench_runner.core.targets import split_target
from bench_runner.core.tree import Tree
from bench_runner.run.bundles.code_that_ran import CodeThatRan
from bench_runner.run.bundles.contents import PRIVATE, Contents, is_on_every_machine, may_be_the_senders
from bench_runner.run.bundles.credentials import is_credentials_file
from bench_runner.run.bundles.manifest import PackedCode
from bench_runner.run.bundles.named_files import NamedFiles, is_data_folder, named_below, texts_in
from bench_runner.store.snapshots.snapshot import Snapshot
from bench_runner.store.snapshots.source_files import CODE_SUFFIXES
from bench_runner.store.snapshots.usage import UsedFiles, usage_of


class CodePacker:
    """Packs the code of experiments that have one snapshot and one working folder."""

    def __init__(
        self, contents: Contents, number: int, snapshot: Snapshot | None, plains: Sequence[Tree], rows: Sequence[Row]
    ) -> None:
        self._contents = contents
        self._number = number
        self._plains = plains
        self._workdir = Path(plains[0]["workdir"] or ".").resolve()
        self._checkouts = snapshot.checkouts if snapshot else {}
        code = CodeThatRan(snapshot, self._workdir, plains, rows)
        self._files = code.files
        self._other_entries = code.other_entries
        self._modules = code.modules
        self._packages = code.packages
        if code.not_found:
            contents.note(f"These packages ran, and are not found now: {', '.join(sorted(code.not_found))}")
        self._roots = [
            folder for folder in self._other_entries if self._other_entries.keys().isdisjoint(folder.parents)
        ]
        self._anchors = list(dict.fromkeys(map(_anchor_of, self._roots)))
        self._packed = PackedCode()
        self.has_code = bool(snapshot or code.files)
        watched = snapshot.watched if snapshot else {}
        self.named_files = NamedFiles(contents, _last_start_ns(rows), watched, of_data=UsedFiles())

    def name_of(self, path: Path) -> str | None:
        """Returns the name of a path that lies within the code's folders, or else None."""
        real_path = _real(path)
        if not self.has_code or not any(map(real_path.is_relative_to, self._roots)):
            return None
        return self._name(real_path)

    def has_folder(self, name: str) -> bool:
        return name in self._packed.folders

    def pack(self) -> PackedCode:
        """Adds the code to the contents, and returns its part of the manifest."""
        packed = self._packed
        data_modules = self._used_modules(self._config_texts("data"))
        modules = data_modules | self._used_modules([*self._config_texts("model", "suite"), *self._modules])
        for module in sorted(modules):
            self._leave_out_data_folders(module, is_of_data=module in data_modules)
        for path, content in self._files.items():
            self._add_file(path, content, is_used=path in modules)
        kept = [path for path in self._files if self._name(path) in self._contents.sources]
        needed = {*self._roots, self._workdir, *(folder for path in kept for folder in path.parents)}
        packed.folders = [
            self._name(folder)
            for folder in self._other_entries
            if folder in needed or not self._contents.is_data(folder)
        ]
        data_texts = [text for path in data_modules for text in texts_in(path, self._files[path])]
        self.named_files = replace(self.named_files, of_data=_as_used(data_texts))
        self._add_named_files([path for path in kept if path in modules or path.suffix not in CODE_SUFFIXES])
        for location in self._packages.values():
            self._link_package(location)
        for top, columns in self._checkouts.items():
            if Path(top) in self._other_entries:  # and not only around the working folder
                packed.checkouts[self._name(Path(top))] = columns
        return packed

    def _name(self, path: Path) -> str:
        """Returns a path's name. Folders that were neighbours stay so, and the folders above them get a number."""
        anchor = max(filter(path.is_relative_to, self._anchors), key=lambda anchor: len(anchor.parts))
        return str(Path(f"code/{self._number}.{self._anchors.index(anchor) + 1}", path.relative_to(anchor)))

    def _leave_out_data_folders(self, module: Path, is_of_data: bool) -> None:
        for text in texts_in(module, self._files[module]):
            if text.startswith("/"):  # `_add_absolute_path` sees to it.
                continue
            for folder in (self._workdir / text, module.parent / text):
                if is_data_folder(folder, is_of_data) and not self._contents.is_data(folder):
                    self._leave_out_data_folder(Path(os.path.normpath(folder)))

    def _leave_out_data_folder(self, folder: Path) -> None:
        code = [path for path in self._files if path.suffix in CODE_SUFFIXES]
        holds_code = any(path.is_relative_to(folder) for path in (self._workdir, *code))
        if not holds_code and any(map(folder.is_relative_to, self._anchors)) and not is_on_every_machine(folder):
            self._contents.leave_out_data_folder(self._name(folder), folder)

    def _add_file(self, path: Path, content: bytes, is_used: bool) -> None:
        name = self._name(path)
        if is_credentials_file(path) and not is_used:
            self._contents.left_out[name] = PRIVATE
        elif path.suffix in CODE_SUFFIXES or not self._contents.is_data(path):
            self._contents.add_text(name, content)
            self._packed.files.append(name)

    def _config_texts(self, *sections: str) -> list[str]:
        """Returns the texts in some sections of the configs, but for the files that the signatures cover."""
        texts: dict[str, None] = {}
        for plain in self._plains:
            map_text([plain[section] for section in sections], lambda text: str(texts.setdefault(text)))
        pinned = {path for plain in self._plains for path in files_by_content(plain).values()}
        return [text for text in texts if text not in pinned]

    def _used_modules(self, texts: Iterable[str]) -> set[Path]:
        """Returns the modules that these texts name, and those that they import, as the snapshot has them."""
        with tempfile.TemporaryDirectory() as top:
            copies = {f"{top}{path}": path for path in self._files if path.suffix == ".py"}
            for copy, path in copies.items():
                Path(copy).parent.mkdir(parents=True, exist_ok=True)
                Path(copy).write_bytes(self._files[path])
            return {copies[copy] for copy in usage_of(copies, texts).modules}

    def _add_named_files(self, readers: Sequence[Path]) -> None:
        """Adds the files that the configs' relative paths, and these modules and settings, name."""
        texts = [text for text in self._config_texts("model", "suite") if not text.startswith("/")]
        for text in texts:
            self._add_path_upwards(text, self._workdir)
        for reader in readers:
            for text in texts_in(reader, self._files[reader]):
                if text.startswith(("/", "~/")) and text != "~/":
                    self._add_absolute_path(text, reader)
                else:
                    self._add_path_upwards(text, self._workdir, reader.parent)
                texts.append(text)
        used = _as_used(texts)
        for folder, names in self._other_entries.items():
            for path in (path for name in names for path in named_below(folder / name, used)):
                if path.suffix not in CODE_SUFFIXES:
                    self.named_files.add(self._name(path), path)

    def _add_path_upwards(self, text: str, *folders: Path) -> None:
        """Adds the file that a path such as ../weights/best.pt leads to."""
        if not text.startswith("../"):
            return
        for folder in folders:
            path = Path(os.path.normpath(folder / text))
            if os.path.isfile(path) and path not in self._files and any(map(path.is_relative_to, self._anchors)):  # noqa: PTH113
                self.named_files.add(self._name(path), path)

    def _add_absolute_path(self, text: str, reader: Path) -> None:
        """Has a path that the code spells out lead into the bundle, so that the colleague's run never follows it."""
        if "\0" in text or "\n" in text:
            return
        path = Path(os.path.normpath(os.path.expanduser(text)))  # noqa: PTH111
        name = self.name_of(path)
        if name is None:
            is_in_any_home = text.startswith("~") and not os.path.isfile(path)  # noqa: PTH113 (such as ~/.cache)
            if is_in_any_home or not may_be_the_senders(path):
                return
            name = self._contents.input_name(path)
        self._packed.absolute_paths.setdefault(self._name(reader), {})[text.rstrip("/")] = name
        if not self.has_folder(name) and os.path.exists(path):  # noqa: PTH110
            self.named_files.add(name, path)

    def _link_package(self, location: Path) -> None:
        """Makes a package importable from the working folder, which comes before PYTHONPATH and any install."""
        link = self._name(self._workdir / location.name)
        is_taken = self.has_folder(link) or link in self._contents.sources
        if not is_taken and location.parent not in self._import_folders():
            self._packed.links[link] = self._name(location)

    def _import_folders(self) -> set[Path]:
        """Returns the folders that a worker imports from in any case."""
        folders = {self._workdir}
        for plain in self._plains:
            if plain["model"].get("root"):
                folders.add(Path(plain["model"]["root"]).resolve())
            file, _, _ = split_target(plain["model"].get("target") or "")
            if file:
                folders.add(file.parent)
        return folders


def _real(path: Path) -> Path:
    """Returns a path as a snapshot spells it: through its folders' links. A linked file keeps its own name."""
    if os.path.isdir(path):  # noqa: PTH112 (pathlib raises for text that cannot be a path)
        return Path(os.path.realpath(path))
    return Path(os.path.realpath(path.parent), path.name)


def _anchor_of(root: Path) -> Path:
    """Returns the folder whose path is dropped from a root's. A home folder has its owner's name, so it is dropped."""
    return root if root == Path.home().resolve() else root.parent


def _last_start_ns(rows: Sequence[Row]) -> int | None:
    starts = [datetime.fromisoformat(row["started_at"]).timestamp() for row in rows if row["started_at"]]
    if not starts:
        return None
    return round(max(starts) * 1e9)


def _as_used(texts: Iterable[str]) -> UsedFiles:
    used = UsedFiles()
    for text in texts:
        used.add_text(text)
    return used
