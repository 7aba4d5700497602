"""One benchmark of one config, as the thing that workers are started for."""

import secrets
import shutil
import socket
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench_runner.experiment.config import Config
from bench_runner.experiment.labels import READ_DATA
from bench_runner.launch.code.mirror import Mirror
from bench_runner.launch.devices import rank_devices, ranks_on_each
from bench_runner.launch.rank_group import RankGroup
from bench_runner.launch.slurm.other_nodes import OtherNode
from bench_runner.launch.workers import Deadline, Worker, WorkerPool

Workers = Worker | RankGroup


@dataclass(frozen=True)
class Site:
    """Where a measurement runs."""

    pool: WorkerPool
    device: str
    log: Path
    deadline: Deadline
    mirror: Mirror | None = None  # where the code comes from, if from a snapshot
    device_uuid: str | None = None
    other_nodes: Sequence[OtherNode] = ()
    report: Callable[[str], None] = lambda text: None  # takes a few words on how far a long benchmark is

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
        self.options, self.ranks = config.suite.benchmarks[benchmark], config.ranks_of(benchmark)
        self.reads_data = benchmark in READ_DATA
        self._cache_dir = tempfile.mkdtemp(dir=site.pool.scratch_dir)

    @contextmanager
    def worker(self, purpose: str) -> Iterator[Workers]:
        """One for each rank. Those fill the job's nodes in turn."""
        site = self.site
        site.note(f"{self.benchmark}: {purpose}")
        on_each = ranks_on_each(self.ranks, site.other_nodes)
        with ExitStack() as stack:
            workers = [stack.enter_context(self._start(rank // on_each)) for rank in range(self.ranks)]
            if site.mirror:
                for worker in workers:
                    worker.call("freeze_imports", top=str(site.mirror.top))
            if self.ranks == 1:
                yield workers[0]
                return
            devices = rank_devices(site.device, on_each)
            group = RankGroup(workers, [devices[rank % on_each] for rank in range(self.ranks)], site.deadline)
            if on_each == self.ranks:
                group.join(f"{self._cache_dir}/ranks-{secrets.token_hex(4)}", on_each)
            else:
                group.join([socket.gethostname(), workers[0].call("host_ranks", count=self.ranks)], on_each)
            yield group

    def _start(self, node: int) -> Worker:
        site = self.site
        if node:
            return site.other_nodes[node - 1].start(site.log, site.deadline, self._cache_dir, site.mirror)
        return site.pool.start(site.log, site.deadline)

    @property
    def centre(self) -> Callable[[Sequence[float]], float]:
        """Behind a queue, most steps may not wait at all while a few wait long, so the median would hide the loader."""
        return statistics.fmean if self.reads_data else statistics.median

    @property
    def is_on_one_core(self) -> bool:
        return self.site.device == "cpu" and self.config.threads_of(self.benchmark) == 1 and not self.reads_data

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
