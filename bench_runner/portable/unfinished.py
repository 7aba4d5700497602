"""A hidden folder for what is not whole yet. If its process is killed, the next one to come removes it."""

import fcntl
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = ".bench-runner-unfinished-"


@contextmanager
def unfinished_folder(parent: Path) -> Iterator[Path]:
    """A new hidden folder in `parent`, which is removed at the end.

    This process holds a lock on a file beside it, which the kernel releases however the process ends.
    """
    _remove_abandoned(parent)
    folder = parent / f"{_PREFIX}{secrets.token_hex(4)}"
    lock = folder.with_name(f"{folder.name}.lock")
    with lock.open("w") as held:
        with suppress(OSError):  # Some file systems have no locks. There nothing is ever taken to be abandoned.
            fcntl.flock(held, fcntl.LOCK_EX)
        try:
            folder.mkdir()
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            lock.unlink(missing_ok=True)


def _remove_abandoned(parent: Path) -> None:
    for lock in parent.glob(f"{_PREFIX}*.lock"):
        with suppress(OSError), lock.open("r+") as held:
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
            lock.unlink()
