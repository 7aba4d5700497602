"""Starts the workers that measure one benchmark of one config."""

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
from bench_runner.store.snapshots.unpacked import UnpackedSnapshot


@dataclass(frozen=True)
class RunContext:
    """Where a measurement runs."""

    pool: WorkerPool
    device: str
    log: Path
    deadline: Deadline
    unpacked: UnpackedSnapshot | None = None  # where the code comes from, if from a snapshot
    device_uuid: str | None = None
    other_nodes: Sequence[OtherNode] = ()
    report: Callable[[str], None] = lambda text: None  # takes a few words on how far a long benchmark is
    import_first: Sequence[str] = ()
    copy_top: Path | None = None  # a folder whose links lead to the user's files, which must stay as they are
    cores: int | None = None  # that the job may use on each of its nodes

    @property
    def kind(self) -> DeviceKind:
        return kind_of(self.device)

    def note(self, line: str) -> None:
        """A line that cannot be logged is no reason to lose a measurement."""
        with suppress(OSError), self.log.open("a", encoding="utf-8") as file:
            file.write(f"[bench-runner] {line}\n")


class WorkerFactory:
    """Starts fresh workers for one benchmark of one config.

    They share one compile cache, which starts empty. Exports are shared with the whole job.
    """

    def __init__(self, config: Config, benchmark: str, context: RunContext, export: ExportSide | None = None) -> None:
        self.config = config
        self._export = export
        self.benchmark = benchmark
        self.context = context
        self.options = config.suite[benchmark]
        self.ranks = config.ranks_of(benchmark)
        self.reads_data = self.options.reads_data
        self._phase = ""
        self._cache_dir = tempfile.mkdtemp(dir=context.pool.scratch_dir)

    @contextmanager
    def worker(self, purpose: str, phase: str | None = None, load: CoreLoad | None = None) -> Iterator[Client]:
        """Yields the client of a fresh worker for each rank. The ranks fill the job's nodes in turn."""
        context = self.context
        context.note(f"{self.benchmark}: {purpose}")
        self.begin_phase(phase or purpose)
        on_each = ranks_on_each(self.ranks, context.other_nodes)
        with Client((self._start(rank // on_each) for rank in range(self.ranks)), context.deadline) as client:
            if context.unpacked:
                client.call(Requests.freeze_imports, str(context.unpacked.top))
            if load and self.ranks == 1 and not self.reads_data:
                client.call(Requests.mind_load, load)
            if context.copy_top:
                client.call(Requests.keep_writes_within, str(context.copy_top))
            if context.import_first:
                client.call(Requests.import_first, list(context.import_first))
            if self.ranks > 1:
                devices = list(map(str, DeviceId.parse(context.device).and_following(on_each)))
                client.join(devices, f"{self._cache_dir}/ranks-{secrets.token_hex(4)}")
            yield client

    def _start(self, node: int) -> Worker:
        context = self.context
        if node:
            return context.other_nodes[node - 1].start(context.log, context.deadline, self._cache_dir, context.unpacked)
        worker = context.pool.start(context.log, context.deadline)
        worker.on_progress = lambda text: context.report(f"{self._phase}, {text}")
        return worker

    def begin_phase(self, name: str) -> None:
        """Names the phase for the progress line of a long benchmark."""
        self._phase = name
        self.context.report(name)

    @property
    def centre(self) -> Callable[[Sequence[float]], float]:
        """The statistic that sums up step times: the median, or the mean where a benchmark reads data.

        Behind a queue, most steps may not wait at all while a few wait long, so the median would hide the loader.
        """
        if self.reads_data:
            return statistics.fmean
        return statistics.median

    def load_now(self) -> CoreLoad | None:
        """The load on the cores, for interleaved workers. None if it cannot bear on them."""
        is_threaded = not self.context.kind.is_accelerator and self.config.threads_of(self.benchmark) != 1
        return load_now() if is_threaded else None

    @property
    def is_compiled(self) -> bool:
        return self.config.optimize.is_compiled

    @property
    def build(self) -> Build:
        """The request that has a worker build this benchmark."""
        build: Build = {
            "config": self.config.plain(),
            "benchmark": self.benchmark,
            "device": self.context.device,
            "cache_dir": self._cache_dir,
            "exports_dir": str(self.context.pool.scratch_dir / "exports"),
        }
        if self._export:
            build["export"] = self._export
        return build

    def __enter__(self) -> "WorkerFactory":
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._cache_dir, ignore_errors=True)
