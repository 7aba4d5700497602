"""A line of the user's program, and how to find it in a stack. Agents import this."""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

_OUR_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"
_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}{os.sep}"
_FIRST_FOLDER = Path.cwd()
_INSTALLED = ("site-packages", "dist-packages")
_LAUNCHERS = ("torch", "accelerate", "pytest", "_pytest")  # They run the user's program, and are not part of it.


@dataclass(frozen=True)
class Place:
    file: str  # absolute
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def user_place(frame: FrameType | None = None) -> Place | None:
    """Returns the innermost line of the user's, from this frame outwards. The default is the caller's."""
    found = next(user_frames(frame or sys._getframe(1)), None)
    if found is None:
        return None
    return place_of(found)


def nearest_place(frame: FrameType | None = None) -> Place:
    """Returns `user_place`, or the innermost line outside torch and our code in a stack that is all a library's."""
    frame = frame or sys._getframe(1)
    place = user_place(frame)
    if place is not None:
        return place
    while frame.f_back is not None and _is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    return place_of(frame)


def user_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields the frames of the user's code, the innermost first."""
    while frame is not None:
        if is_users_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def place_of(frame: FrameType) -> Place:
    return Place(absolute(frame.f_code.co_filename), frame.f_lineno or frame.f_code.co_firstlineno)


@functools.lru_cache(maxsize=8192)
def is_users_file(file: str) -> bool:
    """Returns whether this is neither a library's file nor generated code.

    The installed package that a console script or `-m` runs is the user's.
    """
    if is_our_file(file) or "torchinductor_" in file:
        return False
    if file.startswith("<"):
        return file in ("<string>", "<stdin>") and sys.argv[:1] in (["-c"], ["-"])
    package = _installed_package(file)
    if package is not None:
        return package == _main_package() and package not in _LAUNCHERS
    return not file.startswith(_STANDARD_LIBRARY)


def is_our_file(file: str) -> bool:
    return file.startswith(_OUR_FOLDER)


@functools.lru_cache(maxsize=8192)
def absolute(file: str) -> str:
    """Returns the path that a code object's file has, even if the script has changed its folder since."""
    if file.startswith("<"):
        return file
    return os.path.normpath(_FIRST_FOLDER / file)


def _is_plumbing(file: str) -> bool:
    return is_our_file(file) or file.startswith("<") or _installed_package(file) == "torch"


def _installed_package(file: str) -> str | None:
    parts = Path(file).parts
    for index in reversed(range(len(parts) - 1)):
        if parts[index] in _INSTALLED:
            return parts[index + 1].removesuffix(".py")
    return None


def _main_package() -> str | None:
    """Returns the installed package that the command runs, if it runs one."""
    main = sys.modules.get("__main__")
    file = getattr(main, "__file__", None)
    if file is None:
        return _package_after_m()
    package = _installed_package(file)
    if package is not None or Path(file).parent.name not in ("bin", "Scripts"):
        return package
    return _package_of_console_script(file)


def _package_after_m() -> str | None:
    """While `-m` imports the package, there is no main module yet."""
    if sys.argv[:1] != ["-m"] or "-m" not in sys.orig_argv:
        return None
    return sys.orig_argv[sys.orig_argv.index("-m") + 1].partition(".")[0]


@functools.cache
def _package_of_console_script(file: str) -> str | None:
    try:
        lines = Path(file).read_text(errors="replace").splitlines()
    except OSError:
        return None
    if not any("sys.exit(" in line for line in lines):
        return None
    for line in lines:
        words = line.split()
        if words[:1] == ["from"] and words[1] != "__future__":
            return words[1].partition(".")[0]
    return None
