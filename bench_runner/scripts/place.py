"""A line of the user's program."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    file: str  # absolute
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"
