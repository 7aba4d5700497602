"""What a job that runs a whole command is asked to do, and what it has at hand on its node."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from bench_runner.core.atomic import CannotWrite, replacing
from bench_runner.core.tree import Tree
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep

USAGE_EXIT_CODE = 2  # of a job that ended with a UsageError


@dataclass(frozen=True)
class JobRequest:
    """A command and its arguments. They travel to the node as JSON, so a tuple arrives as a list."""

    command: Literal["tune", "fit", "compare", "bisect"]
    arguments: Tree

    def as_json(self) -> str:
        return json.dumps({"command": self.command, "arguments": self.arguments})

    @classmethod
    def from_json(cls, text: str) -> "JobRequest":
        return cls(**json.loads(text))


@dataclass(frozen=True)
class CommandJob:
    """A request that has reached its node."""

    request: JobRequest
    store: Store
    sweep: Sweep  # that stands for the command
    folder: Path  # of the submission

    def save_result(self, result: Any) -> None:
        """Stores a JSON value for `wait_for_result` to return."""
        try:
            with replacing(result_path(self.folder)) as temporary:
                temporary.write_text(json.dumps(result), "utf-8")
        except CannotWrite as error:  # The job still prints its result.
            print(f"warning: {error}", file=sys.stderr)


def result_path(submission_folder: Path) -> Path:
    return submission_folder / "result.json"
