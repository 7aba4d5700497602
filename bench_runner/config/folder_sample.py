"""The files of a folder that a replay reads and that its signature covers, whatever they are called."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from bench_runner.config.listing import NOTES, list_folder
from bench_runner.core.limits import MAX_READ_FILES

FOLDER_PIN = "folder:"  # starts the pin of a folder


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_in_order(folder: Path, digest: Callable[[Path], str] = _hash) -> list[Path]:
    """Returns the files but for notes, by size and then by content. Of too many, it returns some of every size."""
    names = list_folder(folder, with_dotted=True).files
    files = [folder / name for name in names if Path(name).suffix.lower() not in NOTES]
    sizes = {file: file.stat().st_size for file in files}
    files.sort(key=sizes.__getitem__)
    files = files[:: math.ceil(len(files) / MAX_READ_FILES) or 1]
    counts = Counter(sizes[file] for file in files)

    def place(file: Path) -> tuple[int, str]:
        if counts[sizes[file]] == 1:
            return sizes[file], ""
        return sizes[file], digest(file)

    return sorted(files, key=place)
