"""The folders that take a script's writes."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Layer:
    path: Path  # as the script sees it
    upper: Path

    def location(self, path: Path) -> Path:
        return self.upper / path.relative_to(self.path)

    def files(self) -> Iterator[tuple[Path, Path]]:
        """Yields each file and link as the script saw it, and where it lies."""
        for location in _unlocked_entries(self.upper):
            mode = location.lstat().st_mode
            if stat.S_ISREG(mode) and not mode & stat.S_IRUSR:
                location.chmod(mode | stat.S_IRUSR)
            if stat.S_ISREG(mode) or stat.S_ISLNK(mode):
                yield self.path / location.relative_to(self.upper), location


def make_outside_folder(sandbox_folder: Path, place: Path, prefix: str) -> Path:
    """Makes a folder on another disk. A link to it lets the run's keeper remove it if bench-runner is killed."""
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=place)).resolve()
    (sandbox_folder / f"outside-{folder.name}").symlink_to(folder)
    return folder


def remove_outside_folders(sandbox_folder: Path) -> None:
    for link in list(sandbox_folder.glob("outside-*")):
        remove_folder(link.readlink())
        link.unlink()


def remove_folder(folder: Path) -> None:
    """Removes a folder whatever the modes in it, and follows no link."""
    if folder.exists():
        for _ in _unlocked_entries(folder):
            pass
        shutil.rmtree(folder, ignore_errors=True)


def _unlocked_entries(top: Path) -> Iterator[Path]:
    """Yields all but the folders, which it opens to their owner on its way."""
    pending = [top]
    while pending:
        folder = pending.pop()
        folder.chmod(0o700)
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(Path(entry.path))
                else:
                    yield Path(entry.path)
