"""What Linux has mounted, and where its sockets lie."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from bench_runner.scripts.sandbox.answering import answers_in_time

DISK_TYPES = {"ext4", "ext3", "xfs", "btrfs", "f2fs", "zfs", "bcachefs", "tmpfs"}  # which can hold an upper layer
_NEVER_HANG = DISK_TYPES | {"overlay", "squashfs", "devtmpfs"}


@dataclass(frozen=True)
class Mount:
    path: Path
    type: str
    is_writable: bool


def read_mounts() -> dict[Path, Mount]:
    """Returns the topmost mount at each path."""
    mounts = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        before, _, after = line.partition(b" - ")
        fields = before.split(b" ")
        name = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), fields[4])
        path = Path(os.fsdecode(name))
        mounts[path] = Mount(path, type=os.fsdecode(after.split(b" ")[0]), is_writable=fields[5].startswith(b"rw"))
    return mounts


def mount_of(path: Path, mounts: dict[Path, Mount]) -> Mount | None:
    return next((mounts[folder] for folder in (path, *path.parents) if folder in mounts), None)


def hanging_mounts(mounts: Iterable[Mount]) -> set[Path]:
    """Returns the mounts whose server does not answer. It leaves alone those that a look would mount."""
    paths = {mount.path for mount in mounts if mount.type not in _NEVER_HANG and mount.type != "autofs"}
    return paths - answers_in_time(os.statvfs, paths).keys()


def socket_paths() -> set[Path]:
    """Returns the paths that Unix sockets are bound to."""
    try:
        lines = Path("/proc/net/unix").read_bytes().splitlines()
    except OSError:
        return set()
    names = (line.split(maxsplit=7)[-1] for line in lines if line)
    return {Path(os.fsdecode(name)) for name in names if name.startswith(b"/")}
