"""Hydra's `${now:PATTERN}`. It is filled in as text, so that a whole command has one time, and needs no OmegaConf."""

import re
from datetime import datetime

_NOW = re.compile(r"(?<!\\)\$\{\s*now\s*:([^${}]*)\}")


def uses_now(text: str) -> bool:
    return bool(_NOW.search(text))


def fill_in_now(text: str, now: datetime) -> str:
    """Returns the text with the time in place of each `${now:...}`."""

    def formatted(match: re.Match[str]) -> str:
        pattern = match[1].strip().strip("'\"")
        return now.strftime(pattern)

    return _NOW.sub(formatted, text)
