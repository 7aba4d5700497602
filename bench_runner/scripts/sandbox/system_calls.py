"""The calls into Linux that Python's `os` lacks."""

import ctypes
import os

# These are the same on all processors.
_NUMBERS = {
    "open_tree": 428,
    "move_mount": 429,
    "mount_setattr": 442,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
    "landlock_restrict_self": 446,
}


def system_call(name: str, *arguments: int | str | bytes | None) -> int:
    """Returns the call's result, or raises OSError. A struct is given as bytes."""
    libc = ctypes.CDLL(None, use_errno=True)
    converted = [_to_c(argument) for argument in arguments]
    if name in _NUMBERS:
        result = libc.syscall(ctypes.c_long(_NUMBERS[name]), *converted)
    else:
        result = getattr(libc, name)(*converted)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return result


def _to_c(argument: int | str | bytes | None) -> ctypes.c_long | bytes | None:
    if isinstance(argument, int):
        return ctypes.c_long(argument)
    if isinstance(argument, str):
        return os.fsencode(argument)
    return argument
