"""A run's record: what one execution of one experiment measured."""

import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from bench_runner.core.columns import Figures
from bench_runner.core.tree import Tree
from bench_runner.store.json_files import DamagedFile, read_json, write_json

_RUN_ID = re.compile(r"([^.]+)\.(\d+)\.(\d+)")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class RunId(NamedTuple):
    sweep_id: str
    position: int  # in the sweep's plan
    attempt: int

    def __str__(self) -> str:
        return f"{self.sweep_id}.{self.position}.{self.attempt}"

    @classmethod
    def parse(cls, text: str) -> "RunId | None":
        match = _RUN_ID.fullmatch(text)
        return cls(match[1], int(match[2]), int(match[3])) if match else None


@dataclass(frozen=True)
class Result:
    """How one benchmark ended."""

    benchmark: str
    status: str
    started_at: str
    error: str | None = None
    values: Figures = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    samples: list[dict[str, list[float]]] = field(default_factory=list)  # for each process, seconds by stage
    telemetry: dict[str, list[list[float]]] = field(default_factory=dict)  # for each metric, (seconds, value) pairs


@dataclass(frozen=True)
class Record:
    """It gains a result as each benchmark ends, and never changes once its run is over."""

    run_id: str
    signature: str
    config: Tree
    environment: Figures
    results: list[Result]

    def save(self, path: Path) -> None:
        write_json(path, {**vars(self), "results": [vars(result) for result in self.results]})

    @classmethod
    def load(cls, path: Path | str) -> "Record":
        content = read_json(path, tuple(cls.__dataclass_fields__))
        try:
            results = [Result(**result) for result in content["results"]]
        except TypeError:
            raise DamagedFile(path, "is damaged: its results have the wrong form") from None
        return cls(content["run_id"], content["signature"], content["config"], content["environment"], results)
