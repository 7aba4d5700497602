"""Reads the command lines of the programs that start a script: env, python, torchrun, and a file's first line."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bench_runner.core.errors import UsageError

_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_PYTHON_OPTIONS = re.compile(r"-(?P<flags>[^cmWX]*)(?P<last>[cmWX]?)(?P<value>.*)", re.DOTALL)
_TORCHRUN_FLAGS = ("--standalone", "--run-path", "--use-env", "--virtual-local-rank")
_LONG_SHEBANG = "'''exec' "  # pip's second line, where the interpreter's path is too long for the first


def is_python(word: str) -> bool:
    return bool(_PYTHON.fullmatch(Path(word).name))


@dataclass
class EnvPrefix:
    """The `env A=b`, or just `A=b`, that a command begins with."""

    length: int = 0  # in words
    clears: bool = False
    changes: dict[str, str | None] = field(default_factory=dict)  # None unsets

    @classmethod
    def read(cls, words: Sequence[str]) -> "EnvPrefix":
        prefix = cls()
        while prefix.length < len(words):
            word = words[prefix.length]
            assignment = _ASSIGNMENT.fullmatch(word)
            if assignment:
                prefix.changes[assignment[1]] = assignment[2]
            elif prefix.length and word in ("-i", "-", "--ignore-environment"):
                prefix.clears = True
            elif prefix.length and word in ("-u", "--unset") and prefix.length + 1 < len(words):
                prefix.length += 1
                prefix.changes[words[prefix.length]] = None
            elif prefix.length and word.startswith("-") and word != "--":
                return cls()  # env itself knows this option.
            elif word not in ("env", "/usr/bin/env", "/bin/env", "--"):
                break
            prefix.length += 1
        return prefix

    def applied(self) -> dict[str, str]:
        environment: dict[str, str | None] = {}
        if not self.clears:
            environment.update(os.environ)
        return {name: value for name, value in (environment | self.changes).items() if value is not None}


@dataclass(frozen=True)
class PythonArguments:
    """What follows `python`."""

    options: list[str]  # the interpreter's own
    flags: str  # the letters of those that take no value
    target: list[str]  # a script, `-m` and a module, or `-c` and code, and then their arguments

    @classmethod
    def read(cls, words: Sequence[str]) -> "PythonArguments":
        rest = list(words)
        options: list[str] = []
        flags = ""
        while rest and rest[0].startswith("-") and rest[0] != "-":
            word = rest.pop(0)
            if word == "--":
                break
            if word.startswith("--"):
                options.append(word)
                if word == "--check-hash-based-pycs" and rest:
                    options.append(rest.pop(0))
                continue
            parts = _PYTHON_OPTIONS.fullmatch(word)
            assert parts
            flags += parts["flags"]
            if parts["flags"]:
                options.append(f"-{parts['flags']}")
            if parts["value"]:
                rest.insert(0, parts["value"])
            if parts["last"] in ("c", "m"):
                rest.insert(0, f"-{parts['last']}")
                break
            if parts["last"] and rest:
                options += [f"-{parts['last']}", rest.pop(0)]
        return cls(options, flags, rest)


def torchrun_through(words: Sequence[str], runner: str) -> list[str]:
    """Returns what follows `torchrun`, with `runner` before the script of each rank."""
    rest = list(words)
    options = []
    inserted = [runner]
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        spelled = word.replace("_", "-")
        if spelled == "--no-python":
            raise UsageError("With --no-python, torchrun has no place for the export's run.py. Give it the script.")
        if word in ("-m", "--module"):
            inserted.append("-m")
            continue
        options.append(word)
        has_value = "=" in word or (not word.startswith("--") and len(word) > 2)
        if rest and not has_value and spelled not in (*_TORCHRUN_FLAGS, "--"):
            options.append(rest.pop(0))
    return [*options, *inserted, *rest]


def head_of(file: Path, size_bytes: int = 1024) -> str:
    try:
        with file.open("rb") as stream:
            return os.fsdecode(stream.read(size_bytes))
    except OSError:
        return ""


def interpreter_of(file: Path) -> list[str]:
    """Returns the interpreter and the options that a file's first line names, or nothing."""
    first, _, rest = head_of(file).partition("\n")
    if not first.startswith("#!"):
        return []
    if rest.startswith(_LONG_SHEBANG):
        words = shlex.split(rest.partition("\n")[0].removeprefix(_LONG_SHEBANG))
        if "$0" in words and "$" not in words[0]:
            return words[: words.index("$0")]
    words = first.removeprefix("#!").split()
    if words and Path(words[0]).name == "env":
        del words[0]
        if words[:1] == ["-S"]:
            del words[0]
    return words
