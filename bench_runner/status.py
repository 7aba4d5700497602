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


class Cause(StrEnum):
    """The kind of a failure, where its status is not enough to act on."""

    MACHINE = "machine"  # such as a full disk, which says nothing about the model or its setting
    PLUGIN = "plugin"  # an outside plug-in is broken
    KILLED = "killed"  # by SIGKILL, which is how the kernel says that memory has run out
    LOST_PEER = "lost_peer"  # another rank failed first
    PERHAPS_OOM = "perhaps_oom"  # an error that a full card gives, and other faults too
    PERHAPS_SIZE = "perhaps_size"  # an error of the kind that an input of the wrong size gives
    DATA_DEPENDENT_BRANCH = "data_dependent_branch"


OTHER_STATISTICS = (
    "BatchNorm takes its statistics from each piece, so accumulation is another computation than the whole batch. "
    "Checkpointing is not."
)
ANSWERS = frozenset({Status.OK, Status.OOM, Status.UNSUPPORTED, Status.MISMATCH})


def is_failure(status: str, strict: bool = False) -> bool:
    """Whether a row makes its command exit 1."""
    return status != Status.OK if strict else status not in ANSWERS


class Unsupported(Exception):
    """Raised in a worker when a mode or precision cannot apply to this model or device."""


class DataDependentBranch(Unsupported):
    """The model's Python code branches on a tensor's value, and a traced program holds only one of the branches."""

    def __init__(self, detail: str) -> None:
        super().__init__(f"The model branches on a tensor's value {detail}")


class NotFast(Exception):
    """A program does not take this call, which must go to the user's own code. The message is the reason."""

    def __init__(self, reason: str, is_by_choice: bool = False) -> None:
        """`is_by_choice` says that the user's own code is the faster one for such a call."""
        super().__init__(reason)
        self.is_by_choice = is_by_choice


class DataError(Exception):
    """The data set cannot be used. The message names the file and the fix."""
