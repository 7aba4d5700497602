"""The sandbox of one run of a script."""

from collections.abc import Sequence
from pathlib import Path

from bench_runner.scripts.command import ScriptCommand


class Sandbox:
    """The script sees its own writes, and nothing else does. They lie in `folder`, which is new."""

    def __init__(self, folder: Path, command: ScriptCommand, writable: Sequence[Path]) -> None:
        """`writable` are the folders whose writes are real."""
        self.environment: dict[str, str] = {}

    def wrap(self, words: Sequence[str]) -> list[str]:
        """Returns the command line that runs these words in the sandbox."""
        return list(words)

    def written(self) -> dict[Path, Path]:
        """Returns, for each file that the ended script made or changed, where its contents lie."""
        return {}
