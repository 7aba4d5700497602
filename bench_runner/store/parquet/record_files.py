"""Lists the records' files by sweep. As a script it prints a share of them, so it imports nothing of ours."""

import json
import os
import sys
import zlib
from collections import defaultdict
from collections.abc import Container, Iterable
from contextlib import suppress


def list_records(top: str, signatures: Iterable[str], sweeps: Container[str] | None = None) -> dict[str, list[str]]:
    """Each as `signature/name/size/time`. In plain strings, since pathlib would take longer than the file system."""
    files = defaultdict(list)
    for signature in signatures:
        folder = f"{top}/{signature}/runs/"
        try:
            for name in os.listdir(folder):  # noqa: PTH208
                if name.endswith(".json") and name.count(".") == 3 and (sweep := name.partition(".")[0]):
                    if sweeps is not None and sweep not in sweeps:
                        continue
                    info = os.stat(folder + name)  # noqa: PTH116
                    files[sweep].append(f"{signature}/{name}/{info.st_size}/{info.st_mtime_ns}")
        except (FileNotFoundError, NotADirectoryError):
            continue
    return files


if __name__ == "__main__":
    names, (share, shares) = [], map(int, sys.argv[2:])
    with suppress(FileNotFoundError):
        os.chdir(sys.argv[1])
        names = [name for name in os.listdir() if name[0] != "." and zlib.crc32(os.fsencode(name)) % shares == share]  # noqa: PTH208
    print(json.dumps(list_records(".", names)))
