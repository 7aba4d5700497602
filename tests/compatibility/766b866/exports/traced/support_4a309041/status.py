"""How a benchmark can end."""

import re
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


# Starts the cause of an `error` that says nothing about the model or its setting.
MACHINE_FAULT = "The machine is at fault:"
BROKEN_PLUGIN = "A plug-in is broken:"
BAKED_BRANCH = "The model branches on a tensor's value"
OTHER_STATISTICS = (
    "BatchNorm takes its statistics from each piece, so accumulation is another computation than the whole batch. "
    "Checkpointing is not."
)
# Errors that come of a full card, and of other things too.
PERHAPS_OUT_OF_MEMORY = re.compile(
    "CUFFT_INTERNAL_ERROR|unable to find an engine|Unable to find a valid cuDNN algorithm"
)
ANSWERS = frozenset({Status.OK, Status.OOM, Status.UNSUPPORTED, Status.MISMATCH})


def is_failure(status: str, strict: bool = False) -> bool:
    """Whether a row makes its command exit 1."""
    return status != Status.OK if strict else status not in ANSWERS


class Unsupported(Exception):
    """Raised in a worker when a mode or precision cannot apply to this model or device."""


class DataError(Exception):
    """The data set cannot be used. The message names the file and the fix."""
