"""What is special about a key. A field says so where it is defined, as in `Annotated[Text, Role.FILE]`."""

from enum import Flag, auto


class Role(Flag):
    """How planning, signatures and replays treat a key."""

    UNHASHED = auto()  # left out of the signature: where and how carefully to measure, and mere names
    SHARED = auto()  # the same for all experiments of one command, and never replayed
    CARE = auto()  # No chart or recommendation tells rows apart by it.
    FREE_FORM = auto()  # goes to someone else's code, so that any key is allowed and a null is a value
    TEXT = auto()  # taken as typed, since Hydra's grammar reads 955717e8 as a number and refuses `epoch=3.ckpt`
    WHOLE_TEXT = auto()  # likewise, but a comma is part of the value, as in `node[1,3]`
    LOCATION = auto()  # may start with ~
    PIN = auto()  # The signature takes what `pins` has for it, in place of its path.
    CONTENT = auto()  # Its pin is the hash of its bytes.
    FUNCTION = auto()  # can name a function in the user's code, which snapshots then hold
    RUNS_CODE = auto()  # If it is set, replaying someone else's file needs --trust.
    SHAPES_INT8 = auto()  # hashed all the same in int8, where it decides the scales or which layers stay in float
    FILLED_IN = auto()  # by planning, and no difference that a user would look for

    # The usual combinations.
    SWEEP_WIDE = SHARED | UNHASHED
    EFFORT = CARE | UNHASHED
    PATH = LOCATION | TEXT
    PINNED = PIN | PATH
    FILE = CONTENT | PINNED
    TARGET = FUNCTION | PINNED


class DerivedFrom:
    """Marks a key that planning fills in from other keys of its section. An empty name is the section itself.

    Replaying with a change to one of those clears the key.
    """

    def __init__(self, *keys: str) -> None:
        self.keys = keys
