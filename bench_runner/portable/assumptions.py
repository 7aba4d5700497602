"""Values that a model's Python code read from tensors while it was traced. Its program holds for those values only."""

import linecache
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from bench_runner.status import DataDependentBranch

MOST_READ = 1024  # values of one tensor


class Readable(Protocol):
    """A tensor or a NumPy array."""

    def tolist(self) -> Any: ...


@dataclass(frozen=True)
class Assumption:
    """A value that Python read at one line while the model was traced."""

    line: str  # as file.py:12
    answer: Any
    is_assertion: bool

    def check(self, value: Readable) -> None:
        if value.tolist() == self.answer:
            return
        if self.is_assertion:
            raise AssertionError(f"The assertion at {self.line} fails.")
        raise DataDependentBranch(
            f"at {self.line}. Its export holds the branch for {str(self.answer)[:60]}, "
            f"and another input gave {str(value.tolist())[:60]}. Write it with torch.where or torch.cond."
        )

    @classmethod
    def at(cls, line: str, answer: Any) -> "Assumption":
        """The assumption at `path:number`. It keeps only the file's name, since an export is shared."""
        file, _, number = line.rpartition(":")
        is_assertion = number.isdecimal() and linecache.getline(file, int(number)).lstrip().startswith("assert")
        return cls(Path(line).name, answer, is_assertion)


def check_all(assumptions: Sequence[Assumption], values: Sequence[Readable]) -> None:
    """Checks the assumptions of a graph, whose last values are one for each."""
    if assumptions:
        for assumption, value in zip(assumptions, values[-len(assumptions) :], strict=True):
            assumption.check(value)
