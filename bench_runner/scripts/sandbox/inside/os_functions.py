"""Has `open` and the functions of `os` work on a script's view of the files."""

# ruff: noqa: PTH101, PTH109, PTH116, PTH118, PTH119
import abc
import errno
import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from bench_runner.scripts.sandbox.inside.replacing import Function, replace_everywhere
from bench_runner.scripts.sandbox.inside.view import Entry, View, descriptor_path, failure

# The real functions
_open = open
_os = dict(vars(os))

_READERS = ("statvfs", "pathconf", "getxattr", "listxattr", "readlink")
_OWNERSHIP = ("chmod", "lchmod", "chown", "lchown", "chflags", "lchflags")
_CHANGERS = (*_OWNERSHIP, "utime", "truncate", "setxattr", "removexattr")
_CREATORS = ("mkdir", "mkfifo", "mknod")
_ON_LINKS = ("readlink", "lchmod", "lchown", "lchflags", *_CREATORS)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def redirect_os_functions(view: View) -> None:
    functions = _Functions(view)
    by_name: dict[str, Function] = {
        "open": functions.open_descriptor,
        "stat": functions.stat,
        "lstat": lambda path, *, dir_fd=None: functions.stat(path, dir_fd=dir_fd, follow_symlinks=False),
        "access": functions.access,
        "listdir": functions.listdir,
        "scandir": functions.scandir,
        "chdir": functions.chdir,
        "getcwd": lambda: view.seen_path(_os["getcwd"]()),
        "getcwdb": lambda: os.fsencode(os.getcwd()),
        "fchmod": lambda fd, mode: os.chmod(fd, mode),
        "fchown": lambda fd, uid, gid: os.chown(fd, uid, gid),
        "symlink": functions.symlink,
        "link": functions.link,
        "rename": functions.rename,
        "replace": functions.rename,
        "remove": functions.unlink,
        "unlink": functions.unlink,
        "rmdir": functions.rmdir,
    }
    by_name |= {name: functions.on_location(name, lambda entry: entry.location) for name in _READERS}
    by_name |= {name: functions.on_location(name, view.copy_up) for name in _CHANGERS}
    by_name |= {name: functions.on_location(name, view.for_creating) for name in _CREATORS}
    replacements = {_os[name]: function for name, function in by_name.items() if name in _os}
    replace_everywhere(replacements | {_open: functions.open})
    vars(io)["FileIO"] = _FileIO


def leads_to(path: Any, entry: Entry) -> bool:
    """Returns whether code that knows nothing of the view finds this entry at this path."""
    try:
        return entry.status is not None and os.path.samestat(_os["stat"](path), entry.status)
    except OSError:
        return False


class _Naming:
    """Has an error name the paths that the script gave."""

    def __init__(self, path: Any, other: Any = None) -> None:
        self._path = path
        self._other = other

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, OSError):
            return
        error.filename = self._path if isinstance(self._path, int) else os.fspath(self._path)
        if self._other is not None:
            error.filename2 = os.fspath(self._other)


class _Functions:
    """The methods take the arguments of the functions that they replace, by the same names."""

    def __init__(self, view: View) -> None:
        self._view = view

    def _find(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Entry:
        if not isinstance(path, int):
            return self._view.find(os.fsdecode(path), dir_fd, follow)
        return self._view.find(descriptor_path(path))

    def on_location(self, name: str, locate: Callable[[Entry], str]) -> Function:
        def call(path: Any, *arguments: Any, dir_fd: int | None = None, **keywords: Any) -> Any:
            if isinstance(path, int) and not self._is_users(path):
                return _os[name](path, *arguments, **keywords)
            follow = name not in _ON_LINKS and keywords.get("follow_symlinks", True)
            with _Naming(path):
                location = locate(self._find(path, dir_fd, follow))
                return _os[name](_as_given(location, path), *arguments, **keywords)

        return call

    def _is_users(self, descriptor: int) -> bool:
        """Returns whether a descriptor was opened on a file or folder of the user's."""
        try:
            location = descriptor_path(descriptor)
        except OSError:
            return False
        is_named = location.startswith("/") and os.fstat(descriptor).st_nlink > 0
        return is_named and self._view.seen_path(location) == location and not self._view.find(location).is_real

    def open(self, file: Any, *arguments: Any, **keywords: Any) -> Any:
        has_opener = keywords.get("opener") or len(arguments) > 6
        if not has_opener:
            keywords["opener"] = _opener
        return _open(file, *arguments, **keywords)

    def open_descriptor(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        with _Naming(path):
            entry = self._find(path, dir_fd, follow=not (is_exclusive or flags & os.O_NOFOLLOW))
            location = entry.location
            if is_exclusive:
                location = self._view.for_creating(entry)
            elif flags & _WRITING and (entry.status or flags & os.O_CREAT):
                location = self._view.for_writing(entry, keeps_contents=not flags & os.O_TRUNC)
            return _os["open"](location, flags, mode)

    def stat(self, path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> os.stat_result:
        if isinstance(path, int):
            return os.fstat(path)
        with _Naming(path):
            entry = self._find(path, dir_fd, follow_symlinks)
            if entry.is_folder:  # whose entry may be an earlier one
                return _os["stat"](entry.location)
            return entry.status or _os["stat"](entry.location, follow_symlinks=follow_symlinks)

    def access(self, path: Any, mode: int, *, dir_fd: int | None = None, **keywords: Any) -> bool:
        try:
            entry = self._find(path, dir_fd, keywords.get("follow_symlinks", True))
        except OSError:
            return False
        return _os["access"](_users_folder(entry) or entry.location, mode, **keywords)

    def listdir(self, path: Any = None) -> list[Any]:
        if path is None:
            path = "."
        with _Naming(path):
            return [_as_given(name, path) for name in self._view.names(self._find(path))]

    def scandir(self, path: Any = None) -> Any:
        if path is None:
            path = "."
        with _Naming(path):
            folder = self._find(path)
            if not folder.is_upper and leads_to(path, folder):
                return _os["scandir"](path)
            prefix = "" if isinstance(path, int) else os.fsdecode(path)
            entries = [
                _DirEntry(_as_given(os.path.join(prefix, name), path), f"{folder.path}/{name}")
                for name in self._view.names(folder)
            ]
        return _Listing(iter(entries))

    def chdir(self, path: Any) -> None:
        with _Naming(path):
            _os["chdir"](working_location(self._find(path)))

    def symlink(self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
        with _Naming(src, dst):
            _os["symlink"](src, self._view.for_creating(self._find(dst, dir_fd, follow=False)))

    def link(
        self,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
        follow_symlinks: bool = True,
    ) -> None:
        with _Naming(src, dst):
            destination = self._view.for_creating(self._find(dst, dst_dir_fd, follow=False))
            _os["link"](self._view.copy_up(self._find(src, src_dir_fd, follow_symlinks)), destination)

    def rename(self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        with _Naming(src, dst):
            self._view.move(self._find(src, src_dir_fd, follow=False), self._find(dst, dst_dir_fd, follow=False))

    def unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        with _Naming(path):
            self._view.remove(self._find(path, dir_fd, follow=False), is_folder=False)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        with _Naming(path):
            if os.path.basename(os.fsdecode(path)) == ".":
                raise failure(errno.EINVAL)
            self._view.remove(self._find(path, dir_fd, follow=False), is_folder=True)


def working_location(folder: Entry) -> str:
    """Returns where a process really works. In the user's own folder, native code still finds the user's files."""
    return _users_folder(folder) or folder.location


def _users_folder(entry: Entry) -> str | None:
    path = entry.path or "/"
    if entry.is_folder and entry.shows_lower and _os["access"](path, os.F_OK):
        return path
    return None


def _as_given(text: str, given: Any) -> str | bytes:
    """A function answers in bytes if its path was."""
    if isinstance(given, int) or isinstance(os.fspath(given), str):
        return text
    return os.fsencode(text)


class _FileIO(io.FileIO, metaclass=abc.ABCMeta):
    """Stands for `io.FileIO`, with which torch saves to a name that is not ASCII."""

    def __init__(self, file: Any, mode: str = "r", closefd: bool = True, opener: Function | None = None) -> None:
        super().__init__(file, mode, closefd, opener or _opener)

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        """The files that `open` makes stay instances of `io.FileIO`."""
        if cls is _FileIO and _FileIO.__base__ in other.__mro__:
            return True
        return NotImplemented


def _opener(path: Any, flags: int) -> int:
    return os.open(path, flags, 0o666)


class _DirEntry:
    """Stands for `os.DirEntry`, which Python code cannot make."""

    def __init__(self, path: Any, absolute: str) -> None:
        self.path = path
        self.name = os.path.basename(path)
        self._absolute = absolute

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, follow_symlinks=False)

    def is_junction(self) -> bool:
        return False

    def _is(self, has_type: Callable[[int], bool], follow_symlinks: bool) -> bool:
        with suppress(FileNotFoundError):
            return has_type(self.stat(follow_symlinks=follow_symlinks).st_mode)
        return False


class _Listing:
    """Stands for what `os.scandir` returns."""

    def __init__(self, entries: Iterator[_DirEntry]) -> None:
        self._entries = entries

    def __iter__(self) -> "_Listing":
        return self

    def __next__(self) -> _DirEntry:
        return next(self._entries)

    def __enter__(self) -> "_Listing":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter([])
