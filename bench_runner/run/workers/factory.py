"""One benchmark of one config, as the thing that workers are started for."""

import secrets
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from bench_runner.config.config import Config
from bench_runner.devices.spec import DeviceId, DeviceKind, kind_of
from bench_runner.protocol import Build, CoreLoad, ExportSide, Requests
from bench_runner.run.machine import ranks_on_each
from bench_runner.run.workers.client import Client
from bench_runner.run.workers.core_sharing import load_now
from bench_runner.run.workers.other_nodes import OtherNode
from bench_runner.run.workers.pool import WorkerPool
from bench_runner.run.workers.process import Deadline, Worker
from bench_runner.store.snapshots.mirror import Mirror


@dataclass(frozen=True)
class RunContext:
    """Where a measurement runs."""

    pool: WorkerPool
    device: str
    log: Path
    deadline: Deadline
    mirror: Mirror | None = None  # where the code comes from, if from a snapshot
    device_uuid: str | None = None
    other_nodes: Sequence[OtherNode] = ()
    report: Callable[[str], None] = lambda text: None  # takes a few words on how far a long benchmark is
    import_first: Sequence[str] = ()
    copy_top: Path | None = None  # a folder whose links lead to the user's files, which must stay as they are

    @property
    def kind(self) -> DeviceKind:
        return kind_of(self.device)

    def note(self, line: str) -> None:
        """A line that cannot be logged is no reason to lose a measurement."""
        with suppress(OSError), self.log.open("a", encoding="utf-8") as file:
            file.write(f"[bench-runner] {line}\n")


class WorkerFactory:
    """Its processes share one compile cache, which starts empty. Exports are shared with the whole job."""

    def __init__(self, config: Config, benchmark: str, site: RunContext, export: ExportSide | None = None) -> None:
        self.config, self._export = config, export
        self.benchmark = benchmark
        self.context = self.site = site
        self.options, self.ranks = config.suite[benchmark], config.ranks_of(benchmark)
        self.reads_data = self.options.reads_data
        self._phase = ""
        self._cache_dir = tempfile.mkdtemp(dir=site.pool.scratch_dir)

    @contextmanager
    def worker(self, purpose: str, phase: str | None = None, load: CoreLoad | None = None) -> Iterator[Client]:
        """One for each rank. Those fill the job's nodes in turn."""
        site = self.site
        site.note(f"{self.benchmark}: {purpose}")
        self.begin_phase(phase or purpose)
        on_each = ranks_on_each(self.ranks, site.other_nodes)
        with Client((self._start(rank // on_each) for rank in range(self.ranks)), site.deadline) as client:
            if site.mirror:
                client.call(Requests.freeze_imports, str(site.mirror.top))
            if load and self.ranks == 1 and not self.reads_data:
                client.call(Requests.mind_load, load)
            if site.copy_top:
                client.call(Requests.keep_writes_within, str(site.copy_top))
            if site.import_first:
                client.call(Requests.import_first, list(site.import_first))
            if self.ranks > 1:
                devices = list(map(str, DeviceId.parse(site.device).and_following(on_each)))
                client.join(devices, f"{self._cache_dir}/ranks-{secrets.token_hex(4)}")
            yield client

    def _start(self, node: int) -> Worker:
        site = self.site
        if node:
            return site.other_nodes[node - 1].start(site.log, site.deadline, self._cache_dir, site.mirror)
        worker = site.pool.start(site.log, site.deadline)
        worker.on_progress = lambda text: site.report(f"{self._phase}, {text}")
        return worker

    def begin_phase(self, name: str) -> None:
        self._phase = name
        if self.options.is_whole_job:
            self.site.report(name)

    @property
    def centre(self) -> Callable[[Sequence[float]], float]:
        """Behind a queue, most steps may not wait at all while a few wait long, so the median would hide the loader."""
        return statistics.fmean if self.reads_data else statistics.median

    def load_now(self) -> CoreLoad | None:
        """For workers that take turns. None if it cannot bear on them."""
        is_threaded = not self.site.kind.is_accelerator and self.config.threads_of(self.benchmark) != 1
        return load_now() if is_threaded else None

    @property
    def is_compiled(self) -> bool:
        return self.config.optimize.is_compiled

    @property
    def build(self) -> Build:
        build: Build = {
            "config": self.config.plain(),
            "benchmark": self.benchmark,
            "device": self.site.device,
            "cache_dir": self._cache_dir,
            "exports_dir": str(self.site.pool.scratch_dir / "exports"),
        }
        return build | {"export": self._export} if self._export else build

    def __enter__(self) -> "WorkerFactory":
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._cache_dir, ignore_errors=True)
