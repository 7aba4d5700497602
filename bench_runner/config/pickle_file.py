"""The file that `model.pickle` names. Its first line lists the user's import folders as JSON, and a pickle follows."""

import json
from pathlib import Path

BUNDLED_SUFFIX = ".bundled"  # of an empty file beside one that came in a bundle


def import_folders(path: Path) -> list[str]:
    """Returns the folders to import from. Those of a bundle's sender give way to the working folder."""
    if path.with_name(path.name + BUNDLED_SUFFIX).exists():
        return [str(Path.cwd())]
    with path.open("rb") as file:
        folders: list[str] = json.loads(file.readline())
    return folders
