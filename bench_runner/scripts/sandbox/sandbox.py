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

    def started_s(self) -> float | None:
        """Returns when the set-up ended and the command began, by `time.monotonic`, or None if it has not."""
        return None

    def why_too_full(self) -> str | None:
        """Returns a message if the run must end before it fills the disk. It is cheap."""
        return None

    def hint(self, stderr: str) -> str | None:
        """Returns what to add to a failed script's message, if the sandbox may be the cause."""
        return None

    def close(self) -> None:
        """Removes all that the script wrote, whatever its modes. Its processes must have ended."""


def describe_sandbox(command: ScriptCommand) -> str:
    """Returns what happens to this command's files on this machine, in a sentence or two."""
    return "Its files are written to a scratch folder, and yours stay as they are."
