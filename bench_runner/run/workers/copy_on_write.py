"""Keeps an old commit's code from writing to the working tree, through the links in its copy."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

import torch

_WRITES = os.O_WRONLY | os.O_RDWR
_CHANGE_AN_ENTRY = ("os.mkdir", "os.remove", "os.rmdir", "os.rename")
_CHANGE_A_FILE = ("os.truncate", "os.chmod", "os.utime", "sqlite3.connect", "shutil.rmtree")


def copy_on_write(top: Path) -> None:
    """From now on, just before Python or `torch.save` writes below `top`, replaces the links on the way by copies."""
    is_copying = False

    def detach(name: Any, includes_last: bool) -> None:
        nonlocal is_copying
        if is_copying or not isinstance(name, str | bytes | os.PathLike):
            return
        path = Path(os.path.abspath(os.fsdecode(name)))  # noqa: PTH100 (it must not follow links)
        if path.is_relative_to(top):
            steps = list(reversed(path.parents))
            if includes_last:
                steps.append(path)
            is_copying = True
            try:
                for step in steps:
                    if step.is_relative_to(top) and step.is_symlink() and not step.resolve().is_relative_to(top):
                        _replace_link(step)
            finally:
                is_copying = False

    def on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _CHANGE_A_FILE or (event == "open" and arguments[2] & _WRITES):
            detach(arguments[0], includes_last=True)
        elif event in _CHANGE_AN_ENTRY:
            detach(arguments[0], includes_last=False)
            if event == "os.rename":
                detach(arguments[1], includes_last=False)

    writer: Any = torch.serialization._open_zipfile_writer_file
    original_init = writer.__init__

    def start_writing(self: Any, name: Any) -> None:
        detach(name, includes_last=True)
        original_init(self, name)

    writer.__init__ = start_writing
    sys.addaudithook(on_audit_event)


def _replace_link(link: Path) -> None:
    """Replaces a link by a copy of its file, or by a folder of links."""
    target = link.resolve()
    link.unlink()
    if target.is_dir():
        link.mkdir()
        for entry in target.iterdir():
            (link / entry.name).symlink_to(entry)
    elif target.exists():
        shutil.copyfile(target, link)
