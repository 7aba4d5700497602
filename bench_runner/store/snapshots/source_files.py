"""Reads the user's source files for a snapshot, without walking their data sets or copying their secrets."""

import os
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import bench_runner
from bench_runner.core.limits import MAX_SETTINGS_FILE_BYTES, MAX_SNAPSHOT_BYTES, MAX_SNAPSHOT_ENTRIES
from bench_runner.core.targets import checkouts_of
from bench_runner.store.snapshots.checkout import ignored_in
from bench_runner.store.snapshots.roots import INSTALL_FOLDERS
from bench_runner.store.snapshots.usage import usage_of

SETTINGS_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".gin", ".txt")
CODE_SUFFIXES = (".py", ".pyx", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp")
_WATCHED_SUFFIXES = (".pt", ".pth", ".th", ".ckpt", ".safetensors", ".bin", ".onnx", ".npy", ".npz", ".pkl", ".so")
_MOST_ENTRIES_WITHOUT_CODE = 200  # A folder with more entries than this, and no code among them, holds data.
_ENVIRONMENT_OR_STORE_MARKS = {"pyvenv.cfg", "conda-meta", "xps"}

_READABLE_BY_OTHERS = 0o044  # the group, or everyone
_ENTERABLE_BY_OTHERS = 0o011
_ALL_BUT_READING_BY_OTHERS = 0o622


@dataclass
class SourceFiles:
    """The files that go into one snapshot, and what lies around them. All paths are absolute."""

    contents: dict[str, bytes] = field(default_factory=dict)
    stamps: dict[str, list[int]] = field(default_factory=dict)  # of each file of `contents`, from before it was read
    left_out: dict[str, list[str]] = field(default_factory=dict)  # for each folder that was read, its other entries
    watched: dict[str, list[int]] = field(default_factory=dict)  # the stamps of those that the model may still read
    mode: int = 0o666  # the permissions that all of `contents` have
    is_cut_short: bool = False  # by a limit on the size of snapshots


def stamp(path: str) -> list[int] | None:
    """Returns a file's size and modification time, which tell whether it was written, or None if it is gone."""
    try:
        return _stamp_of(os.stat(path))  # noqa: PTH116
    except OSError:
        return None


def _stamp_of(stat: os.stat_result) -> list[int]:
    return [stat.st_size, stat.st_mtime_ns]


def read_source_files(roots: dict[Path, int], config_texts: Iterable[str]) -> SourceFiles:
    """Reads the code below `code_roots`, and the settings that this code or the config's values name."""
    reader = _Reader(roots)
    reader.walk()
    reader.copy_used(config_texts)
    files = reader.files
    for folder, names in files.left_out.items():  # A folder that was read is not left out.
        names[:] = [name for name in names if f"{folder}/{name}" not in files.left_out]
    return files


class _Reader:
    """Fills one `SourceFiles`."""

    def __init__(self, roots: dict[Path, int]) -> None:
        self.files = SourceFiles()
        self._roots = roots
        self._ignored = {path for checkout in checkouts_of(roots) for path in ignored_in(checkout)}
        self._only_if_used: list[str] = []  # files that may be private
        self._entry_count = 0
        self._byte_count = 0

    def walk(self) -> None:
        """Copies all code that is not private. It goes breadth first, so that a limit cuts off what is furthest."""
        queue = deque((folder, depth, depth) for folder, depth in self._roots.items())
        visited: set[Path] = set()
        while queue:
            folder, root_depth, depth_left = queue.popleft()
            if folder in visited:
                continue
            is_root = folder in self._roots
            entries = _list_unless_foreign(folder, is_root)
            if entries is None:
                continue
            if is_root or _has_code(entries):
                depth_below = root_depth
            elif depth_left and folder not in self._ignored:
                depth_below = depth_left - 1
            else:
                continue
            if not is_root and self._is_past_limit():
                self.files.is_cut_short = True
                return
            visited.add(folder)
            self._read_folder(folder, entries)
            queue.extend((Path(entry.path), root_depth, depth_below) for entry in entries if _may_hold_code(entry))

    def copy_used(self, config_texts: Iterable[str]) -> None:
        """Copies those of the files that may be private which the model imports or names."""
        python_files = [path for path in (*self.files.contents, *self._only_if_used) if path.endswith(".py")]
        used = usage_of(python_files, config_texts)
        for path in self._only_if_used:
            if path in used.modules or (not path.endswith(".py") and used.names(Path(path), self._roots)):
                with suppress(OSError):
                    self._copy(path)
                    folder, name = os.path.split(path)
                    self.files.left_out[folder].remove(name)

    def _is_past_limit(self) -> bool:
        return self._entry_count > MAX_SNAPSHOT_ENTRIES or self._byte_count > MAX_SNAPSHOT_BYTES

    def _read_folder(self, folder: Path, entries: list[os.DirEntry[str]]) -> None:
        self._entry_count += len(entries)
        left_out = self.files.left_out[str(folder)] = []
        for entry in entries:
            is_ignored = folder in self._ignored or Path(entry.path) in self._ignored
            with suppress(OSError, UnicodeEncodeError):
                self._read_entry(entry, is_ignored)
            if entry.path not in self.files.contents:
                left_out.append(entry.name)

    def _read_entry(self, entry: os.DirEntry[str], is_ignored: bool) -> None:
        """Copies a file now, keeps it for `copy_used`, or only watches it, by its kind and by how private it looks."""
        entry.path.encode()  # raises for a name that a zip file, whose names are UTF-8, cannot hold
        if not (entry.name.endswith((*CODE_SUFFIXES, *SETTINGS_SUFFIXES, *_WATCHED_SUFFIXES)) and entry.is_file()):
            return
        stat = entry.stat()
        # Credentials tend to be hidden, ignored by git, or readable by their owner alone.
        may_be_secret = entry.name.startswith(".") or is_ignored or not stat.st_mode & _READABLE_BY_OTHERS
        is_settings = entry.name.endswith(SETTINGS_SUFFIXES) and stat.st_size <= MAX_SETTINGS_FILE_BYTES
        is_code = entry.name.endswith(CODE_SUFFIXES)
        if is_code and not may_be_secret:
            self._copy(entry.path)
        elif is_code or (is_settings and not may_be_secret):
            self._only_if_used.append(entry.path)
        else:
            self.files.watched[entry.path] = _stamp_of(stat)

    def _copy(self, path: str) -> None:
        """Adds a file, and narrows the snapshot's permissions to those who could read the file."""
        file = Path(path)
        stat = file.stat()
        content = file.read_bytes()
        self._byte_count += len(content)
        self.files.contents[path] = content
        self.files.stamps[path] = _stamp_of(stat)
        self.files.mode &= stat.st_mode | _ALL_BUT_READING_BY_OTHERS
        for folder in file.parents:
            if str(folder) in self.files.left_out:
                # Whoever cannot enter the folder cannot read the file. The shift turns each x bit into its r bit.
                may_read = (folder.stat().st_mode & _ENTERABLE_BY_OTHERS) << 2
                self.files.mode &= may_read | _ALL_BUT_READING_BY_OTHERS


def _has_code(entries: Iterable[os.DirEntry[str]]) -> bool:
    return any(entry.name.endswith(CODE_SUFFIXES) for entry in entries)


def _may_hold_code(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir(follow_symlinks=False) and not entry.name.startswith(".") and entry.name not in INSTALL_FOLDERS


def _list_unless_foreign(folder: Path, is_root: bool) -> list[os.DirEntry[str]] | None:
    """Returns a folder's entries, sorted by name, or None if it cannot be read.

    Below a root it also returns None for a data set, a Python environment, a store and bench-runner itself.
    """
    with suppress(OSError), os.scandir(folder) as scan:
        first_entries = list(islice(scan, _MOST_ENTRIES_WITHOUT_CODE + 1))
        is_data = len(first_entries) > _MOST_ENTRIES_WITHOUT_CODE and not _has_code(first_entries)
        is_bench_runner = folder == Path(bench_runner.__file__).resolve().parent
        is_environment_or_store = any(entry.name in _ENVIRONMENT_OR_STORE_MARKS for entry in first_entries)
        if is_root or not (is_data or is_bench_runner or is_environment_or_store):
            return sorted([*first_entries, *scan], key=lambda entry: entry.name)
    return None
