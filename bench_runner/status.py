"""How a benchmark can end."""

from enum import StrEnum


class Status(StrEnum):
    OK = "ok"
    OOM = "oom"
    UNSUPPORTED = "unsupported"
    MISMATCH = "mismatch"
    ERROR = "error"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    CANCELLED = "cancelled"


ANSWERS = frozenset({Status.OK, Status.OOM, Status.UNSUPPORTED, Status.MISMATCH})


def is_failure(status: str, strict: bool = False) -> bool:
    """Whether a row makes its command exit 1."""
    return status != Status.OK if strict else status not in ANSWERS


class Unsupported(Exception):
    """Raised in a worker when a mode or precision cannot apply to this model or device."""
