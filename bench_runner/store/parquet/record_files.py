"""Lists the records' files by sweep. As a script it prints their digests, so it imports nothing of ours."""

import hashlib
import json
import os
import sys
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


def digest_of(files: Iterable[str]) -> str:
    return hashlib.sha256(os.fsencode("\n".join(sorted(files)))).hexdigest()[:16]


if __name__ == "__main__":
    found = {}
    with suppress(FileNotFoundError):
        found = list_records(sys.argv[1], os.listdir(sys.argv[1]))  # noqa: PTH208
    print(json.dumps({sweep_id: digest_of(files) for sweep_id, files in found.items()}))
