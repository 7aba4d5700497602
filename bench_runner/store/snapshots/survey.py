"""Finds the user's source files without importing them, and without walking their data sets."""

import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import bench_runner
from bench_runner.config.keys import values_having
from bench_runner.config.roles import Role
from bench_runner.core.limits import MAX_SETTINGS_FILE_BYTES, MAX_SNAPSHOT_BYTES, MAX_SNAPSHOT_ENTRIES
from bench_runner.core.targets import checkout_of, names_code, split_target
from bench_runner.core.tree import Tree
from bench_runner.store.snapshots.checkout import ignored_in
from bench_runner.store.snapshots.usage import usage_of

_CODE = (".py", ".pyx", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp")
SETTINGS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".gin", ".txt")
_WATCHED = (".pt", ".pth", ".th", ".ckpt", ".safetensors", ".bin", ".onnx", ".npy", ".npz", ".pkl", ".so")
_CROWD = 200  # A folder with more entries than this, and no code among them, holds data.
_NOT_THE_USERS = {"pyvenv.cfg", "conda-meta", "xps"}  # marks an environment or a store
_INSTALLED = {"site-packages", "dist-packages", "node_modules", "__pycache__"}
# How many folders without code may lie in a row on the way to one with code.
_IN_A_CHECKOUT, _BESIDE_THE_CODE, _IN_THE_WORKDIR = 3, 1, 0


@dataclass
class Survey:
    contents: dict[str, bytes] = field(default_factory=dict)
    left_out: dict[str, list[str]] = field(default_factory=dict)
    watched: dict[str, list[int]] = field(default_factory=dict)
    stamps: dict[str, list[int] | None] = field(default_factory=dict)  # of `contents`, from before it was read
    is_cut_short: bool = False
    if_used: list[str] = field(default_factory=list)  # what may be private, and is copied only if the model uses it
    mode: int = 0o666  # the permissions that all of `contents` have


def stamp(path: str) -> list[int] | None:
    try:
        info = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return [info.st_size, info.st_mtime_ns]


def code_roots(plain: Tree) -> dict[Path, int]:
    """The folders that an experiment imports from, nearest first. None if it runs no code of the user's."""
    search = [Path(folder).resolve() for folder in (plain["model"].get("root"), plain["workdir"]) if folder]
    folders = search[:-1]
    named = values_having(plain, Role.FUNCTION)
    targets = [named[key] for key in sorted(named, key=lambda key: key != "model.target") if names_code(named[key])]
    for target in targets:
        file, location, _ = split_target(target)
        folders += _around(file) if file else _module_folders(location.partition(".")[0], search)
    if not folders:
        return {}
    roots = {folder: _IN_A_CHECKOUT if checkout_of(folder) else _BESIDE_THE_CODE for folder in folders}
    roots |= {checkout: _IN_A_CHECKOUT for folder in folders if (checkout := checkout_of(folder))}
    roots.setdefault(search[-1], _IN_THE_WORKDIR)
    return roots


def _around(file: Path) -> Iterator[Path]:
    """A file's folder, and those above it up to the one that its package is imported from."""
    for folder in file.parents:
        yield folder
        if not (folder / "__init__.py").exists():
            return


def _module_folders(name: str, search: list[Path]) -> list[Path]:
    spec = PathFinder.find_spec(name, list(map(str, search))) or (None if name in sys.modules else find_spec(name))
    places = spec and (spec.submodule_search_locations or (spec.has_location and [str(spec.origin)]))
    paths = [Path(place).resolve() for place in places or ()]
    own = [path for path in paths if not _INSTALLED & set(path.parts) and not path.is_relative_to(sys.base_prefix)]
    return [folder for path in own for folder in (path, path.parent) if folder.is_dir()]


def survey(roots: dict[Path, int], texts: Iterable[str] = ()) -> Survey:
    """Breadth first, so that what a limit leaves out lies furthest from the code. `texts` are the config's values."""
    found = Survey()
    ignored = {path for checkout in set(filter(None, map(checkout_of, roots))) for path in ignored_in(checkout)}
    queue = deque((folder, patience, patience) for folder, patience in roots.items())
    entered, entry_count, byte_count = set(), 0, 0
    while queue:
        folder, patience, left = queue.popleft()
        entries = _list(folder, is_root=folder in roots) if folder not in entered else None
        has_code = entries is not None and _has_code(entries)
        if entries is None or not (folder in roots or has_code or (left and folder not in ignored)):
            continue
        if folder not in roots and (entry_count > MAX_SNAPSHOT_ENTRIES or byte_count > MAX_SNAPSHOT_BYTES):
            found.is_cut_short = True
            break
        entered.add(folder)
        entry_count += len(entries)
        found.left_out[str(folder)] = []
        for entry in entries:
            byte_count += _sort(entry, folder in ignored or Path(entry.path) in ignored, found)
            if entry.is_dir(follow_symlinks=False) and not entry.name.startswith(".") and entry.name not in _INSTALLED:
                queue.append((Path(entry.path), patience, patience if has_code or folder in roots else left - 1))
    usage = usage_of((path for path in (*found.contents, *found.if_used) if path.endswith(".py")), texts)
    for path in found.if_used:
        if path in usage.modules or (not path.endswith(".py") and usage.names(Path(path), roots)):
            with suppress(OSError):
                _copy(path, found)
                found.left_out[os.path.dirname(path)].remove(os.path.basename(path))  # noqa: PTH119, PTH120
    for parent, names in found.left_out.items():
        names[:] = [name for name in names if f"{parent}/{name}" not in found.left_out]
    return found


def _has_code(entries: Iterable[os.DirEntry[str]]) -> bool:
    return any(entry.name.endswith(_CODE) for entry in entries)


def _list(folder: Path, is_root: bool) -> list[os.DirEntry[str]] | None:
    with suppress(OSError), os.scandir(folder) as listing:
        entries = list(islice(listing, _CROWD + 1))
        is_data = len(entries) > _CROWD and not _has_code(entries)
        is_ours = folder == Path(bench_runner.__file__).resolve().parent
        if is_root or not (is_data or is_ours or _NOT_THE_USERS & {entry.name for entry in entries}):
            return sorted([*entries, *listing], key=lambda entry: entry.name)
    return None


def _sort(entry: os.DirEntry[str], is_ignored: bool, found: Survey) -> int:
    """Copies an entry or notes that it is left out. Returns the bytes copied."""
    with suppress(OSError, UnicodeEncodeError):
        entry.path.encode()  # A zip file's names are UTF-8.
        if entry.name.endswith((*_CODE, *SETTINGS, *_WATCHED)) and entry.is_file():
            info = entry.stat()
            # Credentials tend to be hidden, ignored by git, or readable by their owner alone.
            may_be_secret = entry.name.startswith(".") or is_ignored or not info.st_mode & 0o044
            is_settings = entry.name.endswith(SETTINGS) and info.st_size <= MAX_SETTINGS_FILE_BYTES
            is_code = entry.name.endswith(_CODE)
            if is_code and not may_be_secret:
                return _copy(entry.path, found)
            if is_code or (is_settings and not may_be_secret):
                found.if_used.append(entry.path)
            else:
                found.watched[entry.path] = [info.st_size, info.st_mtime_ns]
    found.left_out[os.path.dirname(entry.path)].append(entry.name)  # noqa: PTH120
    return 0


def _copy(path: str, found: Survey) -> int:
    """Returns its bytes."""
    file = Path(path)
    info = file.stat()
    found.contents[path] = data = file.read_bytes()
    found.stamps[path] = [info.st_size, info.st_mtime_ns]
    found.mode &= info.st_mode | 0o622
    for folder in (one for one in file.parents if str(one) in found.left_out):
        found.mode &= (folder.stat().st_mode & 0o011) << 2 | 0o622  # Whoever cannot enter it cannot read the file.
    return len(data)
