"""Takes what is private out of the zip archives that PyTorch saves programs in."""

import os
import zipfile
from collections.abc import Iterable
from pathlib import Path

from bench_runner.core.atomic import replacing


def drop_members(path: Path, *endings: str, emptied: tuple[str, ...] = (), blanked: Iterable[str] = ()) -> None:
    """Rewrites an archive without the members that have these endings, and without the folder names in `blanked`.

    Members with an ending of `emptied` keep only their names.
    Each folder's name is overwritten at its own length, so that machine code still runs.
    """
    folders = {os.fsencode(folder) for folder in blanked if len(folder) > len("/tmp")}
    longest_first = sorted(folders, key=len, reverse=True)
    with replacing(path) as temporary, zipfile.ZipFile(path) as old, zipfile.ZipFile(temporary, "w") as new:
        for name in old.namelist():
            if name.endswith(endings):
                continue
            content = b"" if name.endswith(emptied) else old.read(name)
            for folder in longest_first:
                content = content.replace(folder, b"/".ljust(len(folder), b"_"))
            new.writestr(zipfile.ZipInfo(name), content)
