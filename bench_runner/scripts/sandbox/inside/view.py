"""The files as a script sees them: the user's, under the script's own changes.

All processes share the state, which lies in one folder. `upper` has each written path beneath it. `deleted` has an
empty file for each path of the user's that is gone, with all beneath it. `version` changes whenever a folder does.
"""

# ruff: noqa: PTH101, PTH102, PTH104, PTH106, PTH108, PTH109, PTH115, PTH116, PTH208, PTH211
import errno
import mmap
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

# These names keep the real functions, when those of `os` are replaced.
from os import access, chmod, getcwd, link, listdir, lstat, mkdir, readlink, rename, rmdir, symlink, unlink, utime
from os import open as open_descriptor
from os import stat as real_stat
from stat import S_IMODE, S_ISDIR, S_ISLNK, S_ISREG
from typing import NamedTuple

_MOST_LINKS = 40
_MOST_CACHED_FOLDERS = 20_000
_COPIED_BYTES = 2**20


class Entry(NamedTuple):
    """A name in a folder that exists."""

    path: str  # as the script sees it, without links. The root's is empty.
    parent: "Entry | None"
    status: os.stat_result | None  # None if nothing has that name
    location: str  # where it lies, or would
    is_real: bool = False  # Writes to it are not redirected.
    is_upper: bool = False
    shows_lower: bool = True  # The user's file or folder of that name has not been deleted.

    @property
    def is_folder(self) -> bool:
        return self.status is not None and S_ISDIR(self.status.st_mode)


def failure(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class View:
    def __init__(self, folder: str, real: Sequence[str]) -> None:
        self.upper = f"{folder}/upper"
        self._deleted = f"{folder}/deleted"
        self._real = set(real)
        self._root = Entry("", None, lstat("/"), self.upper, is_upper=True)
        descriptor = open_descriptor(f"{folder}/version", os.O_RDWR)
        self._version = mmap.mmap(descriptor, 0)
        os.close(descriptor)
        self._folders: dict[str, tuple[bytes, Entry]] = {}

    def seen_path(self, location: str) -> str:
        """Returns the script's name for a location."""
        if location == self.upper or location.startswith(f"{self.upper}/"):
            return location[len(self.upper) :] or "/"
        return location

    def absolute(self, path: str, dir_fd: int | None = None) -> str:
        if path.startswith("/"):
            return self.seen_path(path)
        folder = getcwd() if dir_fd is None else descriptor_path(dir_fd)
        return f"{self.seen_path(folder)}/{path}"

    def find(self, path: str, dir_fd: int | None = None, follow: bool = True) -> Entry:
        """Raises OSError if the path's folder does not exist."""
        if not path:
            raise failure(errno.ENOENT)
        folder, _, name = self.absolute(path, dir_fd).rstrip("/").rpartition("/")
        version = self._version[:]
        cached = self._folders.get(folder)
        if cached is None or cached[0] != version:
            cached = (version, self._walk(self._root, folder, follow=True))
            if len(self._folders) > _MOST_CACHED_FOLDERS:
                self._folders.clear()
            if cached[1].is_folder and not cached[1].is_real:
                self._folders[folder] = cached
        entry = self._walk(cached[1], name, follow)
        if path.endswith("/") and follow and entry.status and not entry.is_folder:
            raise failure(errno.ENOTDIR)
        return entry

    def _walk(self, entry: Entry, path: str, follow: bool) -> Entry:
        names = path.split("/")[::-1]
        links = 0
        while names:
            name = names.pop()
            if not entry.is_folder:
                raise failure(errno.ENOTDIR if entry.status else errno.ENOENT)
            if name in ("", "."):
                continue
            if name == "..":
                entry = entry.parent or entry
                continue
            child = self.child(entry, name)
            if _is_kernels(child.path):  # whose links only the kernel can follow
                whole = "/".join([child.path, *reversed(names)])
                return Entry(whole, entry, _status(whole, follow), whole, is_real=True)
            if not (child.status and S_ISLNK(child.status.st_mode) and (names or follow)):
                entry = child
                continue
            links += 1
            if links > _MOST_LINKS:
                raise failure(errno.ELOOP)
            target = self.seen_path(readlink(child.location))
            names += target.rstrip("/").split("/")[::-1]
            if target.startswith("/"):
                entry = self._root
        return entry

    def child(self, folder: Entry, name: str) -> Entry:
        path = f"{folder.path}/{name}"
        if folder.is_real or path in self._real:
            return Entry(path, folder, _status(path), path, is_real=True)
        shows_lower = folder.shows_lower
        if folder.is_upper:
            shows_lower = shows_lower and not self._is_deleted(path)
            status = _status(self.upper + path)
            if status:
                return Entry(path, folder, status, self.upper + path, is_upper=True, shows_lower=shows_lower)
        status = _status(path) if shows_lower else None
        if status:
            return Entry(path, folder, status, path)
        return Entry(path, folder, None, self.upper + path, shows_lower=shows_lower)

    def names(self, folder: Entry) -> list[str]:
        """Lists a folder, in the order of the user's."""
        names = listdir(folder.location)
        if not folder.is_upper or not folder.shows_lower:
            return names
        lower = []
        deleted = set()
        with suppress(FileNotFoundError, NotADirectoryError):
            lower = listdir(folder.path or "/")
            marked = listdir(self._deleted + folder.path)
            deleted = {name for name in marked if self._is_deleted(f"{folder.path}/{name}")}
        return list(dict.fromkeys([name for name in lower if name not in deleted] + names))

    def for_creating(self, entry: Entry) -> str:
        """Returns where to make a new file, folder or link."""
        if entry.status:
            raise failure(errno.EEXIST)
        self._open_folder_of(entry)
        return entry.location

    def for_writing(self, entry: Entry, keeps_contents: bool) -> str:
        """Returns where to write a file, which need not exist."""
        if entry.status is None:
            return self.for_creating(entry)
        if not access(entry.location, os.W_OK):
            raise failure(errno.EACCES)
        return self.copy_up(entry, keeps_contents)

    def copy_up(self, entry: Entry, keeps_contents: bool = True) -> str:
        """Returns where an existing path may be changed."""
        if entry.status is None:
            raise failure(errno.ENOENT)
        if entry.is_real or entry.is_upper or entry.parent is None:
            return entry.location
        self.copy_up(entry.parent)
        location = self.upper + entry.path
        mode = entry.status.st_mode
        with suppress(FileExistsError):  # Another process was first.
            if S_ISDIR(mode):
                mkdir(location)
                chmod(location, S_IMODE(mode) | 0o700)
            elif S_ISLNK(mode):
                symlink(readlink(entry.location), location)
            elif S_ISREG(mode):
                _copy_file(entry.location, location, entry.status, keeps_contents)
            else:
                raise failure(errno.EACCES)
        if S_ISDIR(mode):
            self._note_change()
        return location

    def remove(self, entry: Entry, is_folder: bool) -> None:
        if entry.status is None:
            raise failure(errno.ENOENT)
        self._check_replaceable(entry, is_folder)
        self._open_folder_of(entry)
        self._hide_lower(entry)
        if entry.is_real or entry.is_upper:
            (rmdir if is_folder else unlink)(entry.location)
        if not S_ISREG(entry.status.st_mode):
            self._note_change()

    def move(self, source: Entry, destination: Entry) -> None:
        if source.status is None:
            raise failure(errno.ENOENT)
        if source.path == destination.path:
            return
        if destination.path.startswith(f"{source.path}/"):
            raise failure(errno.EINVAL)
        if destination.status:
            self._check_replaceable(destination, source.is_folder)
        self._open_folder_of(source)
        self._open_folder_of(destination)
        target = destination.location if destination.is_real else self.upper + destination.path
        rename(self._copy_up_all(source), target)
        self._hide_lower(source)
        self._hide_lower(destination)
        self._note_change()

    def _check_replaceable(self, entry: Entry, by_folder: bool) -> None:
        if entry.is_folder != by_folder:
            raise failure(errno.ENOTDIR if by_folder else errno.EISDIR)
        if by_folder and self.names(entry):
            raise failure(errno.ENOTEMPTY)

    def _copy_up_all(self, entry: Entry) -> str:
        location = self.copy_up(entry)
        if entry.is_folder and entry.shows_lower and not entry.is_real:
            for name in self.names(entry):
                self._copy_up_all(self.child(entry, name))
        return location

    def _open_folder_of(self, entry: Entry) -> None:
        """Makes an entry's folder ready for a change. Raises PermissionError if the user could not make that."""
        folder = entry.parent
        if entry.is_real or folder is None:
            return
        lower = _status(folder.path or "/") if folder.shows_lower else None
        if lower and lower.st_uid != os.geteuid() and not access(folder.path or "/", os.W_OK):
            raise failure(errno.EACCES)
        self.copy_up(folder)

    def _is_deleted(self, path: str) -> bool:
        marker = self._deleted + path
        return access(marker, os.F_OK) and not access(f"{marker}/", os.F_OK)

    def _hide_lower(self, entry: Entry) -> None:
        if entry.is_real or not entry.shows_lower or not _status(entry.path):
            return
        marker = self._deleted
        for name in entry.path.split("/")[1:]:
            with suppress(FileExistsError):
                mkdir(marker)
            marker += f"/{name}"
        if access(f"{marker}/", os.F_OK):
            _remove_markers(marker)
        os.close(open_descriptor(marker, os.O_WRONLY | os.O_CREAT, 0o600))

    def _note_change(self) -> None:
        self._version[:] = os.urandom(len(self._version))


def descriptor_path(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return readlink(f"/proc/self/fd/{descriptor}")


def _is_kernels(path: str) -> bool:
    return path.startswith(("/proc/", "/sys/", "/dev/")) and not f"{path}/".startswith("/dev/shm/")


def _status(location: str, follow: bool = False) -> os.stat_result | None:
    try:
        return real_stat(location, follow_symlinks=follow)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _copy_file(source: str, destination: str, status: os.stat_result, keeps_contents: bool) -> None:
    """The copy appears whole, and does not replace one that another process has made."""
    partial = f"{destination.rpartition('/')[0]}/.copying-{os.urandom(8).hex()}"
    writer = open_descriptor(partial, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        with os.fdopen(writer, "wb") as copy:
            if keeps_contents:
                with os.fdopen(open_descriptor(source, os.O_RDONLY), "rb") as original:
                    while chunk := original.read(_COPIED_BYTES):
                        copy.write(chunk)
        chmod(partial, S_IMODE(status.st_mode))
        utime(partial, ns=(status.st_atime_ns, status.st_mtime_ns))
        try:
            link(partial, destination)
        except OSError:  # which a disk without links raises too
            if not _status(destination):
                rename(partial, destination)
    finally:
        with suppress(FileNotFoundError):
            unlink(partial)


def _remove_markers(folder: str) -> None:
    for name in listdir(folder):
        marker = f"{folder}/{name}"
        if S_ISDIR(lstat(marker).st_mode):
            _remove_markers(marker)
        else:
            unlink(marker)
    rmdir(folder)
