"""Writes files that appear whole or not at all."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bench_runner.core.errors import BenchError, UsageError
from bench_runner.portable.unfinished import unfinished_folder


class CannotWrite(BenchError):
    """A file or a folder could not be written, as on a full disk."""

    def __init__(self, path: Path, error: OSError) -> None:
        reason = os.strerror(error.errno) if error.errno else str(error)
        super().__init__(f"Cannot write {path}: {reason}.")


@contextmanager
def replacing(path: Path, exclusive: bool = False) -> Iterator[Path]:
    """Yields a temporary path, which then becomes `path`. If `exclusive`, that must not exist yet."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        if exclusive:
            _link(temporary, path)
        else:
            temporary.replace(path)
    except OSError as error:
        if exclusive and isinstance(error, FileExistsError):
            raise
        raise CannotWrite(path, error) from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def _link(temporary: Path, path: Path) -> None:
    """Gives the temporary file its name. Raises FileExistsError if that is taken."""
    try:
        path.hardlink_to(temporary)
    except OSError as error:
        if temporary.stat().st_nlink > 1:  # If NFS loses its reply, the second try fails on the link that it made.
            return
        if isinstance(error, FileExistsError):
            raise
        path.touch(exist_ok=False)  # Without hard links, the file is empty for an instant.
        temporary.replace(path)


@contextmanager
def refusing_unwritable() -> Iterator[None]:
    """Raises CannotWrite as UsageError. It is for what is written before anything has run."""
    try:
        yield
    except CannotWrite as error:
        raise UsageError(f"{error} Choose another output_dir.") from None


def refuse_unusable(folder: Path) -> None:
    """Raises UsageError now if `new_folder` could not make this folder later."""
    if _is_taken(folder) or folder.absolute() == Path.cwd():
        raise UsageError(f"{folder} exists already, and is not overwritten. Choose another folder, or remove it.")
    nearest_existing = next(parent for parent in folder.absolute().parents if parent.exists())
    try:
        tempfile.TemporaryDirectory(dir=nearest_existing, prefix=".").cleanup()
    except OSError as error:
        raise UsageError(f"{CannotWrite(folder, error)} Choose another folder.") from None


def _is_taken(path: Path) -> bool:
    """Returns whether anything but an empty folder has this path."""
    if path.is_symlink():
        return True
    if path.is_dir():
        return any(path.iterdir())
    return path.exists()


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a temporary folder, which then becomes `path`. That may only be there already if it is empty."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with unfinished_folder(path.parent) as temporary:
            yield temporary
            temporary.rename(path)
    except OSError as error:
        raise CannotWrite(path, error) from error
