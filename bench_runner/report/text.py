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
_DROPPED_PREFIX = re.compile(r"^(model\.kwargs|suite|launcher|data)\.(?!source$|target$|kwargs)")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # The last ones reverse text.


def _escaped(match: re.Match[str]) -> str:
    code = ord(match[0])
    if code < 256:
        return f"\\x{code:02x}"
    return f"\\u{code:04x}"


def printable(text: str) -> str:
    """The text with its control characters written as escapes, so that a terminal shows them and does not obey them."""
    return _CONTROL.sub(_escaped, text)


def on_one_line(text: str) -> str:
    return " ".join(printable(text).split())


def split_at_commas(values: Sequence[str]) -> list[str]:
    return [name.strip() for value in values for name in value.split(",") if name.strip()]


def short_path(path: Path | str) -> str:
    """The path relative to the current folder, if it lies within that."""
    path = Path(path)
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return str(path)


def store_option(store: Store) -> str:
    """What to append to a suggested command so that it finds this store."""
    if store.root == Path("outputs").absolute():
        return ""
    return " " + shlex.quote(f"output_dir={short_path(store.root)}")


def reproduce_command(signature: str, store: Store, overrides: Sequence[str] = ()) -> str:
    words = ["bench-runner", "reproduce", signature]
    if store.file:
        words += ["--from", str(store.file)]
    return shlex.join([*words, *overrides]) + store_option(store)


def describe_counts(rows: Sequence[Row]) -> str:
    """How many rows have each status, such as `4 ok, 1 oom`."""
    counts = Counter(row["status"] for row in rows)
    return ", ".join(f"{counts[status]:,} {status}" for status in Status if counts[status]) or "no results yet"


def section_title(model: str, benchmark: str, device: str | None) -> str:
    title = f"{model} {benchmark}"
    if device:
        title += f" on {device}"
    return title


def short_key(key: str) -> str:
    """A config key as a table's heading."""
    return _SHORT_KEYS.get(key) or _DROPPED_PREFIX.sub("", key)


def setting_text(value: Any) -> str:
    """A value as it would be typed in an override."""
    if not isinstance(value, str):
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False).replace('"', "")
    if value.startswith("/"):
        return short_path(value)
    return value
