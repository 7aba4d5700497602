"""Users' text and settings, made safe and short for a terminal."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench_runner.core.row import Row
from bench_runner.status import Status
from bench_runner.store.store import Store

_SHORT_KEYS = {"batch_size": "batch", "chunk_size": "chunk"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # The last ones reverse text.


def _escaped(code: int) -> str:
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"


def printable(text: str) -> str:
    """Shows control characters instead of sending them."""
    return _CONTROL.sub(lambda match: _escaped(ord(match[0])), text)


def short_path(path: Path | str) -> str:
    path = Path(path)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def store_option(store: Store) -> str:
    """What a suggested command needs in order to find this store."""
    return "" if store.root == Path("outputs").absolute() else " " + shlex.quote(f"output_dir={short_path(store.root)}")


def reproduce_command(signature: str, store: Store, overrides: Sequence[str] = ()) -> str:
    source = ["--from", str(store.file)] if store.file else []
    return shlex.join(["bench-runner", "reproduce", signature, *source, *overrides]) + store_option(store)


def describe_counts(rows: Sequence[Row]) -> str:
    counts = Counter(row["status"] for row in rows)
    return ", ".join(f"{counts[status]:,} {status}" for status in Status if counts[status]) or "no results yet"


def short_key(key: str) -> str:
    """As a heading."""
    return _SHORT_KEYS.get(key) or re.sub(r"^(model\.kwargs|suite|launcher|data)\.(?!source$|target$|kwargs)", "", key)


def setting_text(value: Any) -> str:
    """As it would be typed in an override."""
    if isinstance(value, str):
        return short_path(value) if value.startswith("/") else value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).replace('"', "")
