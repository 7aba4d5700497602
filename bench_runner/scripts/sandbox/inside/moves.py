"""Renames and links by copying, where the sandbox has put one disk's files on several mounts.

An overlay without privileges also refuses to rename any folder that existed before.
"""

# ruff: noqa: PTH104, PTH108, PTH112, PTH114, PTH118, PTH120
import errno
import os
from collections.abc import Callable
from typing import Any

from bench_runner.scripts.sandbox.inside.replacing import Function, replace_everywhere


def allow_moves_between_mounts() -> None:
    replace_everywhere(
        {
            os.rename: _with_fallback(os.rename, _move),
            os.replace: _with_fallback(os.replace, _move),
            os.link: _with_fallback(os.link, _copy),
        }
    )


def _with_fallback(function: Function, fallback: Callable[[str, str], None]) -> Function:
    def call(src: Any, dst: Any, **options: Any) -> None:
        try:
            function(src, dst, **options)
            return
        except OSError as error:
            has_descriptor = options.get("src_dir_fd") is not None or options.get("dst_dir_fd") is not None
            if error.errno != errno.EXDEV or has_descriptor:
                raise
        fallback(os.fsdecode(src), os.fsdecode(dst))

    return call


def _copy(source: str, destination: str) -> None:
    import shutil

    if _is_folder(source):
        shutil.copytree(source, destination, symlinks=True)
    else:
        shutil.copy2(source, destination, follow_symlinks=False)


def _move(source: str, destination: str) -> None:
    """The copy gets its name by a rename, which is atomic and refuses what any rename would."""
    os.lstat(source)
    folder = os.path.dirname(destination.rstrip("/"))
    copy = os.path.join(folder, f".moving-{os.urandom(8).hex()}")
    try:
        _copy(source, copy)
        os.rename(copy, destination)
    finally:
        _remove(copy)
    _remove(source)


def _remove(path: str) -> None:
    import shutil

    if _is_folder(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
