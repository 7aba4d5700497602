"""Decides what to mount where, and fills the upper layers with what an overlay cannot copy there itself.

A user namespace has two limits. A folder with a mount beneath it cannot be overlaid, so each of its entries is taken by
itself. And the kernel copies up nothing that is foreign, which means of another user or another group.
"""

import contextlib
import os
import shutil
import stat
from collections import deque
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from bench_runner.scripts.sandbox.mount_table import Mount, hanging_mounts, socket_paths
from bench_runner.scripts.sandbox.namespace import Step
from bench_runner.scripts.sandbox.scratch import Layer

SHARED_MEMORY = Path("/dev/shm")
_KERNEL_FOLDERS = [Path(name) for name in ("/proc", "/sys", "/dev/pts", "/dev/mqueue", "/dev/hugepages")]
_UNWRITTEN_TYPES = {"autofs", "nsfs", "rpc_pipefs", "devtmpfs"}
_MOST_COPIED_BYTES = 64 * 2**20
_MOST_SPLIT_ENTRIES = 500
_MOST_SURVEYED_ENTRIES = 2000


class NoOverlay(Exception):
    """Overlays would not let this command write here. The message says why."""


class MountPlanner:
    def __init__(
        self, mounts: dict[Path, Mount], folder: Path, memory_folder: Path, working_folder: Path, is_privileged: bool
    ) -> None:
        """The layers go in `folder`. Those over shared memory go in `memory_folder`, to be as fast."""
        self.layers: dict[Path, Layer] = {}
        self._mounts = mounts
        self._folder = folder
        self._memory_folder = memory_folder
        self._working_folder = working_folder
        self._is_privileged = is_privileged
        self._steps: dict[Path, Step] = {}
        self._above_mounts = {parent for path in mounts for parent in path.parents}
        self._hanging: set[Path] = set()
        self._made_folders: dict[Path, Path] = {}  # for each, the folder that it stands for
        self._spare_bytes = _MOST_COPIED_BYTES

    def plan(self, named: Sequence[Path], others: Sequence[Path], real: Sequence[Path]) -> list[Step]:
        """The script must be able to write in `named`, and should be in `others`. Its writes in `real` are real."""
        self._cover_mounts(wanted={part for path in (*named, *others) for part in (path, *path.parents)})
        self._keep_sockets()
        for path in (*real, *_KERNEL_FOLDERS):
            if path in real or path in self._mounts:
                self._steps[path] = Step(action="real", path=str(path))
        for path in (self._folder, self._memory_folder):
            self._hide(path)
        if not self._is_privileged:
            for path in (*named, *others):
                self._make_folders(path if path.is_dir() else path.parent)
            for path in dict.fromkeys([*named, *filter(_is_shared, others)]):
                self._survey(path)
        for location, original in reversed(self._made_folders.items()):
            self._imitate(original, location)
        return [self._steps[path] for path in sorted(self._steps)]

    def step_of(self, path: Path) -> Step | None:
        """Returns the step that decides about a path. Without one the path is read-only."""
        for folder in (path, *path.parents):
            if folder in self._steps or folder in self._hanging:
                return self._steps.get(folder)
        return None

    def _layer_of(self, path: Path) -> Layer | None:
        step = self.step_of(path)
        if step is None or step["action"] != "overlay":
            return None
        return self.layers[Path(step["path"])]

    def _cover_mounts(self, wanted: set[Path]) -> None:
        mounts = [mount for mount in self._mounts.values() if not any(map(mount.path.is_relative_to, _KERNEL_FOLDERS))]
        self._hanging = hanging_mounts(mount for mount in mounts if mount.path not in wanted)
        for mount in sorted(mounts, key=lambda mount: mount.path):
            if not self._hanging.isdisjoint([mount.path, *mount.path.parents]):
                continue
            if mount.is_writable and mount.type not in _UNWRITTEN_TYPES and mount.path != Path("/dev"):
                self._cover(mount.path, wanted)
            else:
                self._leave_read_only(mount.path)

    def _cover(self, path: Path, wanted: set[Path]) -> None:
        try:
            is_folder = stat.S_ISDIR(path.lstat().st_mode)
        except OSError:
            self._leave_read_only(path)
            return
        if not is_folder:
            if not self._copy(path):
                self._leave_read_only(path)
        elif not os.access(path, os.X_OK):
            self._leave_read_only(path)
        elif self._is_privileged or path not in self._above_mounts:
            self._add_overlay(path, lower=path)
        else:
            self._split(path, wanted)

    def _split(self, folder: Path, wanted: set[Path]) -> None:
        """Covers each entry of a folder. If the user may write in it, an imitation takes the folder's place."""
        entries = _entries(folder, _MOST_SPLIT_ENTRIES + 1)
        is_listed = len(entries) <= _MOST_SPLIT_ENTRIES and os.access(folder, os.R_OK)
        if is_listed and os.access(folder, os.W_OK):
            empty = self._folder / "empty"
            empty.mkdir(exist_ok=True)
            layer = self._add_overlay(folder, lower=empty)
            for entry in entries:
                self._imitate_entry(entry, layer, wanted)
            return
        self._leave_read_only(folder)
        paths = {path for path in wanted | self._above_mounts if folder in path.parents[:1]}
        if is_listed:
            paths |= {Path(entry.path) for entry in entries if entry.is_dir(follow_symlinks=False)}
        for path in sorted(paths - self._mounts.keys()):
            self._cover(path, wanted)

    def _imitate_entry(self, entry: os.DirEntry[str], layer: Layer, wanted: set[Path]) -> None:
        path = Path(entry.path)
        if path in (self._folder, self._memory_folder):
            return
        if entry.is_dir(follow_symlinks=False):
            layer.location(path).mkdir()
            # The script could not delete or rename a folder that has an overlay of its own.
            if path.is_relative_to(self._working_folder) and self._copy_small_folder(path):
                return
        else:
            layer.location(path).touch()
        if path not in self._mounts:
            self._cover(path, wanted)

    def _add_overlay(self, path: Path, lower: Path) -> Layer:
        home = self._memory_folder if path == SHARED_MEMORY else self._folder
        layer = Layer(path, upper=home / str(len(self.layers)) / "upper")
        layer.upper.mkdir(parents=True)
        self._made_folders[layer.upper] = path
        self.layers[path] = layer
        self._steps[path] = Step(action="overlay", path=str(path), lower=str(lower), upper=str(layer.upper))
        return layer

    def _leave_read_only(self, path: Path) -> None:
        self._steps[path] = Step(action="read-only", path=str(path))

    def _keep_sockets(self) -> None:
        """Nothing listens on a socket that is seen through an overlay."""
        for name in socket_paths():
            if self._layer_of(name):
                path = Path(os.path.realpath(name))
                with contextlib.suppress(OSError):
                    if path.is_socket():
                        self._leave_read_only(path)

    def _hide(self, path: Path) -> None:
        """An overlay answers with an error for its own layers, which would end a walk through the temporary files."""
        layer = self._layer_of(path)
        if layer:
            self._make_folders(path.parent)
            with contextlib.suppress(FileExistsError):
                os.mknod(layer.location(path), stat.S_IFCHR, 0)  # a whiteout

    def _survey(self, top: Path) -> None:
        """Copies up what is foreign in a folder, nearest first. Raises NoOverlay if that is too much."""
        pending = deque([top])
        seen = {top}
        while pending:
            path = pending.popleft()
            if not self._layer_of(path):
                continue
            for found in self._prepare(path):
                if found not in seen and len(seen) < _MOST_SURVEYED_ENTRIES:
                    seen.add(found)
                    pending.append(found)
        if _is_shared(top) and len(seen) >= _MOST_SURVEYED_ENTRIES:
            raise NoOverlay(f"{top} belongs to another user or group, and holds many files")

    def _prepare(self, path: Path) -> list[Path]:
        """Copies up a foreign path that the user could change. Returns the paths that it leads to."""
        try:
            status = path.lstat()
        except OSError:
            return []
        if stat.S_ISDIR(status.st_mode):
            if _is_foreign(status):
                self._make_folders(path)
            if path.name == ".git" or path in (self._folder, self._memory_folder):
                return []
            return [Path(entry.path) for entry in _entries(path, _MOST_SURVEYED_ENTRIES)]
        is_link = stat.S_ISLNK(status.st_mode)
        needs_copy = _is_foreign(status) and (is_link or stat.S_ISREG(status.st_mode)) and _may_change(path)
        if needs_copy and not self._copy(path):
            raise NoOverlay(f"{path} belongs to another user or group, and is too much to copy")
        if not is_link:
            return []
        target = Path(os.path.realpath(path))
        if not self._layer_of(target) or not os.access(target, os.W_OK):
            return []
        self._make_folders(target.parent)
        return [target]

    def _make_folders(self, folder: Path) -> None:
        layer = self._layer_of(folder)
        if layer is None:
            return
        for path in (*reversed(folder.parents), folder):
            if path.is_relative_to(layer.path) and layer.location(path) not in self._made_folders:
                layer.location(path).mkdir(exist_ok=True)
                self._made_folders[layer.location(path)] = path

    def _copy(self, path: Path) -> bool:
        """Copies a file or a link into its folder's layer. Returns False if it cannot."""
        layer = self._layer_of(path.parent)
        try:
            status = path.lstat()
            is_plain = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
            if layer is None or not is_plain or status.st_size > self._spare_bytes:
                return False
            self._make_folders(path.parent)
            location = layer.location(path)
            if path.is_symlink():
                location.unlink(missing_ok=True)
            shutil.copyfile(path, location, follow_symlinks=False)
        except OSError:
            return False
        self._spare_bytes -= status.st_size
        if not path.is_symlink():
            self._imitate(path, location)
        return True

    def _copy_small_folder(self, folder: Path) -> bool:
        if folder in self._above_mounts or folder in self._mounts:
            return False
        paths = list(islice(folder.rglob("*"), _MOST_SPLIT_ENTRIES + 1))
        if len(paths) > _MOST_SPLIT_ENTRIES or sum(path.lstat().st_size for path in paths) > self._spare_bytes:
            return False
        self._make_folders(folder)
        for path in paths:
            if stat.S_ISDIR(path.lstat().st_mode):
                self._make_folders(path)
            elif not self._copy(path):
                return False
        return True

    def _imitate(self, original: Path, copy: Path) -> None:
        """Gives a copy its original's times, and lets the user do with it what they may do with the original."""
        status = original.stat()
        mode = stat.S_IMODE(status.st_mode)
        if self._is_privileged:
            os.chown(copy, status.st_uid, status.st_gid)
        elif status.st_uid != os.geteuid():
            rights = sum(right for right in (os.R_OK, os.W_OK, os.X_OK) if os.access(original, right))
            mode = mode & ~stat.S_IRWXU | rights << 6
        copy.chmod(mode)
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))


def _entries(folder: Path, most: int) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(islice(entries, most))
    except OSError:
        return []


def _is_foreign(status: os.stat_result) -> bool:
    return status.st_uid != os.geteuid() or status.st_gid != os.getegid()


def _is_shared(path: Path) -> bool:
    """Returns whether a path is foreign, and yet the user's to change. What lies in it then tends to be so too."""
    status = path.stat()
    return _is_foreign(status) and os.access(path, os.W_OK) and not status.st_mode & stat.S_ISVTX


def _may_change(path: Path) -> bool:
    """Returns whether the user may write a file or replace it."""
    if not path.is_symlink() and os.access(path, os.W_OK):
        return True
    return os.access(path.parent, os.W_OK) and not path.parent.stat().st_mode & stat.S_ISVTX
