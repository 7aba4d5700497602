"""One benchmark of one config, as the thing that workers are started for."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench_runner.experiment.config import Config
from bench_runner.launch.code.mirror import Mirror
from bench_runner.launch.workers import Deadline, Worker, WorkerPool


@dataclass(frozen=True)
class Site:
    """Where a measurement runs."""

    pool: WorkerPool
    device: str
    log: Path
    deadline: Deadline
    mirror: Mirror | None = None  # where the code comes from, if from a snapshot

    def note(self, line: str) -> None:
        """A line that cannot be logged is no reason to lose a measurement."""
        with suppress(OSError), self.log.open("a", encoding="utf-8") as file:
            file.write(f"[bench-runner] {line}\n")


class Subject:
    """Its processes share one compile cache, which starts empty."""

    def __init__(self, config: Config, benchmark: str, site: Site) -> None:
        self.config = config
        self.benchmark = benchmark
        self.site = site
        self._cache_dir = tempfile.mkdtemp(dir=site.pool.scratch_dir)

    @contextmanager
    def worker(self, purpose: str) -> Iterator[Worker]:
        self.site.note(f"{self.benchmark}: {purpose}")
        with self.site.pool.start(self.site.log, self.site.deadline) as worker:
            if self.site.mirror:
                worker.call("freeze_imports", top=str(self.site.mirror.top))
            yield worker

    @property
    def is_compiled(self) -> bool:
        """Then each process takes seconds to start, even with a warm cache."""
        return self.config.optimize.mode not in ("eager", "jit")

    @property
    def request(self) -> dict[str, Any]:
        """The arguments of the requests that build the benchmark."""
        return {
            "config": self.config.tree(),
            "benchmark": self.benchmark,
            "device": self.site.device,
            "cache_dir": self._cache_dir,
        }

    def __enter__(self) -> "Subject":
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._cache_dir, ignore_errors=True)
