"""Moves a process into a private copy of the machine's mounts, in which nothing is writable unless a step says so."""

import contextlib
import os
import struct
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

from bench_runner.scripts.sandbox.system_calls import system_call

_NEW_MOUNTS = 0x20000
_NEW_USERS = 0x10000000

_MOVE = 1 << 13
_RECURSIVE = 1 << 14
_UNBINDABLE = 1 << 17
_PRIVATE = 1 << 18

_AT_CWD = -100
_AT_NO_AUTOMOUNT = 0x800
_AT_EMPTY_PATH = 0x1000
_AT_RECURSIVE = 0x8000
_CLONE_TREE = 1
_FROM_DESCRIPTOR = 4
_READ_ONLY = struct.pack("=4Q", 1, 0, 0, 0)


class Step(TypedDict):
    """What to mount at a path."""

    action: Literal["overlay", "read-only", "real"]
    path: str
    lower: NotRequired[str]
    upper: NotRequired[str]


class MountPlan(TypedDict):
    steps: list[Step]  # parents first
    staging: str  # an empty folder
    is_privileged: bool  # The process may mount without a user namespace.


def enter_namespace(plan: MountPlan) -> list[str]:
    """Returns the paths that are read-only because their overlay failed."""
    working_folder = Path.cwd()
    _unshare(plan["is_privileged"])
    system_call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
    system_call("mount", "tmpfs", plan["staging"], "tmpfs", 0, None)
    # Otherwise each bind of a folder above it would copy the new tree too.
    system_call("mount", None, plan["staging"], None, _UNBINDABLE, None)
    root = f"{plan['staging']}/root"
    Path(root).mkdir()
    _bind("/", root, is_writable=False)
    failed = []
    for step in plan["steps"]:
        target = root + step["path"]
        if step["action"] == "real":
            _bind(step["path"], target, is_writable=True)
            continue
        if step["action"] == "overlay":
            try:
                _overlay(step, target, plan["is_privileged"])
                continue
            except OSError:
                failed.append(step["path"])
        with contextlib.suppress(OSError):  # It has vanished, or the user cannot reach it.
            _bind(step["path"], target, is_writable=False)
    os.chdir(root)
    system_call("mount", ".", "/", None, _MOVE, None)
    os.chroot(".")
    os.chdir(working_folder)
    return failed


def _unshare(is_privileged: bool) -> None:
    if is_privileged:
        system_call("unshare", _NEW_MOUNTS)
        return
    user = os.geteuid()
    group = os.getegid()
    system_call("unshare", _NEW_MOUNTS | _NEW_USERS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def _bind(source: str, target: str, is_writable: bool) -> None:
    tree = system_call("open_tree", _AT_CWD, source, _CLONE_TREE | _AT_RECURSIVE | _AT_NO_AUTOMOUNT | os.O_CLOEXEC)
    try:
        if not is_writable:
            system_call("mount_setattr", tree, "", _AT_EMPTY_PATH | _AT_RECURSIVE, _READ_ONLY, len(_READ_ONLY))
        system_call("move_mount", tree, "", _AT_CWD, target, _FROM_DESCRIPTOR)
    finally:
        os.close(tree)


def _overlay(step: Step, target: str, is_privileged: bool) -> None:
    # Unless it is volatile, an overlay flushes the whole disk when the script exits. A volatile one leaves its work
    # folder unusable.
    work = Path(step["upper"]).with_name(f"work-{os.getpid()}")
    work.mkdir()
    options = ["volatile", "index=off", "metacopy=off"]
    options.append("redirect_dir=on" if is_privileged else "userxattr")
    with contextlib.ExitStack() as stack:
        for name, folder in {"lowerdir": step["lower"], "upperdir": step["upper"], "workdir": str(work)}.items():
            # A descriptor's name holds no comma or colon, and is short.
            descriptor = os.open(folder, os.O_PATH)
            stack.callback(os.close, descriptor)
            options.append(f"{name}=/proc/self/fd/{descriptor}")
        system_call("mount", "overlay", target, "overlay", 0, ",".join(options))
