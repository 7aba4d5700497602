"""Has Linux refuse a process's writes outside some folders. It cannot refuse a change of a mode or a time."""

import os
import struct
import sys
from collections.abc import Sequence

from bench_runner.scripts.sandbox.system_calls import system_call

_ASK_VERSION = 1
_PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38

_WRITE = 1 << 1
_MAKE_AND_REMOVE = sum(1 << bit for bit in range(4, 13))
_MOVE = 1 << 13  # from version 2
_TRUNCATE = 1 << 14  # from version 3


def landlock_version() -> int:
    """Returns 0 if this machine has no Landlock."""
    if sys.platform != "linux":
        return 0
    try:
        return system_call("landlock_create_ruleset", None, 0, _ASK_VERSION)
    except OSError:
        return 0


def restrict_writes(folders: Sequence[str]) -> None:
    """Leaves this process and its children only these folders, the devices and the kernel's settings to write."""
    version = landlock_version()
    rights = _WRITE | _MAKE_AND_REMOVE
    if version >= 2:
        rights |= _MOVE
    if version >= 3:
        rights |= _TRUNCATE
    allowed = dict.fromkeys(["/dev", "/proc", "/sys"], rights & (_WRITE | _TRUNCATE))
    allowed.update(dict.fromkeys(folders, rights))
    ruleset = system_call("landlock_create_ruleset", struct.pack("=Q", rights), 8, 0)
    for folder, folder_rights in allowed.items():
        if os.access(folder, os.F_OK):
            descriptor = os.open(folder, os.O_PATH)
            system_call("landlock_add_rule", ruleset, _PATH_BENEATH, struct.pack("=Qi", folder_rights, descriptor), 0)
    system_call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    system_call("landlock_restrict_self", ruleset, 0)
