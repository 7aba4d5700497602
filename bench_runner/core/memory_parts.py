"""The words for what memory is used for."""

from typing import Literal, NamedTuple, get_args

Part = Literal["weights", "gradients", "optimizer", "inputs", "activations", "workspace", "runtime", "other"]
PARTS: tuple[Part, ...] = get_args(Part)

# These stand in place of a module's name.
BACKWARD = "the backward pass"
UPDATE = "the update"
OUTSIDE = "no module"


class Block(NamedTuple):
    """One allocation of a step. With negative bytes, the freeing of one that is older than the step."""

    module: str
    operator: str
    call: int  # how often that module had called that operator before
    inner: str  # the operator within that one which asked for it
    part: Part
    bytes: int
    begin: int  # Moments count the step's allocations and frees.
    end: int | None
