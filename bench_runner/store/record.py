"""A run's record: what one execution of one experiment measured."""

import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from bench_runner.core.columns import Figures
from bench_runner.core.tree import Tree
from bench_runner.store.json_files import DamagedFile, read_json, write_json

Samples = list[dict[str, list[float]]]  # for each process, the seconds of each step by stage
TelemetrySeries = dict[str, list[list[float]]]  # for each metric, its readings as (seconds, value)

_RUN_ID = re.compile(r"([^.]+)\.(\d+)\.(\d+)")


def now() -> str:
    """The time as the store writes it: ISO 8601, in UTC."""
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class RunId(NamedTuple):
    """The name of one attempt at one experiment of a sweep."""

    sweep_id: str
    position: int  # in the sweep's plan
    attempt: int

    def __str__(self) -> str:
        return f"{self.sweep_id}.{self.position}.{self.attempt}"

    @classmethod
    def parse(cls, text: str) -> "RunId | None":
        match = _RUN_ID.fullmatch(text)
        if not match:
            return None
        return cls(sweep_id=match[1], position=int(match[2]), attempt=int(match[3]))


@dataclass(frozen=True)
class Result:
    """How one benchmark ended."""

    benchmark: str
    status: str
    started_at: str
    error: str | None = None
    values: Figures = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    samples: Samples = field(default_factory=list)
    telemetry: TelemetrySeries = field(default_factory=dict)


@dataclass(frozen=True)
class Record:
    """A run's JSON file. It gains a result as each benchmark ends, and never changes once the run is over."""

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
        return cls(
            run_id=content["run_id"],
            signature=content["signature"],
            config=content["config"],
            environment=content["environment"],
            results=results,
        )
