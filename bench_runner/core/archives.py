"""Takes what is private out of the zip archives that PyTorch saves programs in."""

import os
import zipfile
from collections.abc import Iterable
from pathlib import Path

from bench_runner.core.atomic import replacing


def drop_members(path: Path, *endings: str, blanked: Iterable[str] = ()) -> None:
    """The folders in `blanked` are overwritten at their own length, so that machine code still runs."""
    folders = sorted({os.fsencode(folder) for folder in blanked if len(folder) > len("/tmp")}, key=len, reverse=True)
    with replacing(path) as temporary, zipfile.ZipFile(path) as old, zipfile.ZipFile(temporary, "w") as new:
        for name in old.namelist():
            if not name.endswith(endings):
                content = old.read(name)
                for folder in folders:
                    content = content.replace(folder, b"/".ljust(len(folder), b"_"))
                new.writestr(zipfile.ZipInfo(name), content)
