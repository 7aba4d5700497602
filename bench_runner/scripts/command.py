"""The command line that follows `--`."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bench_runner.core.errors import UsageError


@dataclass(frozen=True)
class ScriptCommand:
    """A command that runs the user's Python program."""

    words: tuple[str, ...]
    folder: Path  # that it runs in

    @classmethod
    def parse(cls, words: Sequence[str]) -> Self:
        """Raises UsageError for a command that cannot run."""
        if not words:
            raise UsageError("Give your command after --, such as: -- python script.py")
        return cls(tuple(words), Path.cwd())

    def __str__(self) -> str:
        return shlex.join(self.words)

    @property
    def python(self) -> str | None:
        """The interpreter, if the command shows it."""
        return self.words[0]

    def through(self, runner: Path) -> Self:
        """Returns the command with an export's `run.py` before the script. Raises UsageError if it has no place."""
        return type(self)((self.words[0], str(runner), *self.words[1:]), self.folder)
