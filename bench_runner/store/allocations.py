"""The allocations of a run's step, which lie beside its log. They are a cache: a probe without them is run again."""

import gzip
import json
from pathlib import Path

from bench_runner.core.atomic import replacing
from bench_runner.protocol import Allocations


def _path(log: Path, benchmark: str) -> Path:
    return log.with_suffix(f".{benchmark}.allocations.gz")


def save_allocations(log: Path, benchmark: str, allocations: Allocations) -> None:
    text = json.dumps(allocations, separators=(",", ":"))
    with replacing(_path(log, benchmark)) as temporary:
        temporary.write_bytes(gzip.compress(text.encode(), compresslevel=3))


def load_allocations(log: Path, benchmark: str) -> Allocations | None:
    try:
        allocations: Allocations = json.loads(gzip.decompress(_path(log, benchmark).read_bytes()))
    except (OSError, EOFError, ValueError):
        return None
    return allocations
