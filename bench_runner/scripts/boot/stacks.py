"""Says where a script is."""

import re
from collections.abc import Iterator, Sequence
from types import FrameType

PACKAGE_FOLDER = __file__.removesuffix("scripts/boot/stacks.py")  # with its last slash
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3\.\d+t?/")

Line = tuple[str, int]  # a file, and a line's number


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def is_ours(file: str) -> bool:
    return file.startswith(PACKAGE_FOLDER)


def _is_shown(file: str) -> bool:
    """Generated code has a name in angle brackets, as has the user's after `-c`."""
    return not is_ours(file) and (file in ("<string>", "<stdin>") or not file.startswith("<"))


def is_users(file: str) -> bool:
    return _is_shown(file) and not _LIBRARY.search(file)


def describe_stack(stack: Sequence[Line]) -> str:
    """Returns the user's line, and the library's that it has called. The stack begins with the innermost."""
    lines = [(file, number) for file, number in stack if _is_shown(file)]
    if not lines:
        return ""
    innermost = "{}:{}".format(*lines[0])
    users = [f"{file}:{number}" for file, number in lines if is_users(file)]
    if not users or users[0] == innermost:
        return innermost
    return f"{users[0]} (in {innermost})"


def describe_frame(frame: FrameType | None) -> str:
    return describe_stack([(outer.f_code.co_filename, outer.f_lineno) for outer in outwards(frame)])
