"""The paths that a command is likely to use. Looking at them also has an automounter mount them."""

import contextlib
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bench_runner.scripts.command import ScriptCommand
from bench_runner.scripts.sandbox.answering import answers_in_time

_SOURCE_SUFFIXES = {".py", ".sh", ".yaml", ".yml", ".toml", ".json"}
_READ_CHARACTERS = 2**18
_MOST_LITERALS = 50
_LITERAL = re.compile(r"""["' =](~?/\w[\w./@+-]*)""")


def paths_in_command(command: ScriptCommand) -> list[Path]:
    """Returns the working folder, and then what the arguments name, also as `--out=PATH`."""
    texts = ["."]
    for word in command.words[1:]:
        texts += [word, word.partition("=")[2]]
    paths = (command.folder / expanded(text) for text in dict.fromkeys(texts))
    return list(dict.fromkeys(map(_nearest_existing, paths)))


def other_likely_paths(named: Sequence[Path]) -> list[Path]:
    """Returns the home and temporary folders, and what is named in variables and in the named scripts and configs."""
    texts = ["~", tempfile.gettempdir(), "/tmp", "/var/tmp"]
    texts += [value for value in os.environ.values() if value.startswith("/") and ":" not in value]
    literals = []
    for path in named:
        if path.suffix in _SOURCE_SUFFIXES and path.is_file():
            with contextlib.suppress(OSError), path.open(errors="replace") as file:
                literals += _LITERAL.findall(file.read(_READ_CHARACTERS))
    texts += list(dict.fromkeys(literals))[:_MOST_LITERALS]
    answers = answers_in_time(_nearest_existing, map(expanded, texts))
    return list(dict.fromkeys(filter(None, answers.values())))


def expanded(text: str) -> Path:
    """Returns the path with its `~` replaced, if that names a user."""
    try:
        return Path(text).expanduser()
    except RuntimeError:
        return Path(text)


def _nearest_existing(path: Path) -> Path:
    """Returns the path without links, or else its nearest folder that exists."""
    resolved = Path(os.path.realpath(path))
    return next(part for part in (resolved, *resolved.parents) if os.access(part, os.F_OK))
