"""One side of a live comparison with its code in place, and what is measured of it without the other side."""

import py_compile
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import cast

from bench_runner.comparing.comparison import CodeUsed
from bench_runner.comparing.origin import Origin
from bench_runner.config.config import Config
from bench_runner.core.row import Row
from bench_runner.core.tree import Tree
from bench_runner.protocol import ImportedModule, Requests
from bench_runner.run.machine import Devices
from bench_runner.run.workers.factory import RunContext, WorkerFactory
from bench_runner.run.workers.process import Deadline, WorkerFailed
from bench_runner.status import Status
from bench_runner.store.record import now
from bench_runner.store.snapshots.unpacked import UnpackedSnapshot, config_to_run, git_columns
from bench_runner.timing.figures import fact_columns

# The columns of a stored row that must not pass for today's.
_STALE_COLUMNS = ("time_s", "peak_memory_bytes", "memory_parts", "error", "git_commit", "git_dirty")
_FACTS = ("source_files", "threads", "weights")


@dataclass(frozen=True)
class SoloRun:
    """What a side showed in a worker of its own: whether it runs, its peak memory, and the code that it imported."""

    row: Row
    code: CodeUsed
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class LiveSide:
    """A or B, ready to run."""

    name: str
    row: Row
    origin: Origin | None
    plain: Tree  # the row's config, with the paths of the code that is to run
    devices: Devices
    unpacked: UnpackedSnapshot | None = None
    folder: Path | None = None  # with the origin's files
    obstacle: str | None = None  # why it cannot run

    @cached_property
    def config(self) -> Config:
        return config_to_run(self.plain, self.unpacked)

    @property
    def device(self) -> str:
        return self.devices.resolve(self.config.device_of(self.row["benchmark"]))

    @property
    def rank_devices(self) -> list[str]:
        return self.devices.for_ranks(self.device, self.config.ranks_of(self.row["benchmark"]))

    def worker_factory(self, log: Path, deadline: Deadline) -> WorkerFactory:
        import_first = []
        copy_top = None
        if self.origin and self.folder:
            top = self.unpacked.path_of(self.folder) if self.unpacked else self.folder
            import_first = [str(top / name) for name in self.origin.import_from]
            if self.origin.commit:
                copy_top = self.folder.parent
        context = RunContext(
            pool=self.devices.pool,
            device=self.device,
            log=log,
            deadline=deadline,
            unpacked=self.unpacked,
            import_first=import_first,
            copy_top=copy_top,
        )
        return WorkerFactory(self.config, self.row["benchmark"], context)

    def run_solo(self, factory: WorkerFactory) -> SoloRun:
        """Builds the side and measures its memory. Raises UsageError if it imports the wrong code."""
        row = self._fresh_row()
        try:
            measured, imported = self._measure(factory)
        except WorkerFailed as failure:
            row.update({"status": failure.status, "error": str(failure), "source_files": None, "source_hash": None})
            return SoloRun(row, CodeUsed(self.origin))
        row.update(measured)
        if self.unpacked:
            for module in imported:
                module["file"] = module["file"].removeprefix(str(self.unpacked.top))
        files = {module["module"]: module["file"] for module in imported}
        if not (self.origin and self.folder):
            return SoloRun(row, CodeUsed(self.origin, files))
        has_own_files = Path(self.plain["model"].get("config") or "/").is_relative_to(self.folder)
        notes = self.origin.check(self.name, self.folder, imported, has_own_files)
        if self.origin.commit:
            _compile_to_bytecode(imported, self.folder)
        files = {module: file.removeprefix(f"{self.folder}/") for module, file in files.items()}
        return SoloRun(row, CodeUsed(self.origin, files), notes)

    def _fresh_row(self) -> Row:
        """The stored row without its figures, and with today's device, commit and model files."""
        if self.origin and self.origin.commit:
            git = {"git_commit": self.origin.commit, "git_dirty": False}
        else:
            git = dict(git_columns(self.plain, self.unpacked))
        model = self.plain["model"]
        built_from = {key: model[key] for key in ("contents", "arguments") if key in model}
        stored_config = self.row["config"]
        config = stored_config | {"model": stored_config["model"] | built_from, "pins": self.plain["pins"]}
        today = {**self.devices.describe(self.device), **git, "config": config, "started_at": now()}
        return cast(Row, {**self.row, **dict.fromkeys(_STALE_COLUMNS), **today})

    def _measure(self, factory: WorkerFactory) -> tuple[Row, list[ImportedModule]]:
        """Returns the measured columns and the user's modules that were imported. Raises WorkerFailed."""
        if self.obstacle:
            raise WorkerFailed(Status.ERROR, self.obstacle)
        runs_model = factory.options.runs_model
        memory = {}
        if runs_model and factory.config.optimize.has_own_allocator:
            with factory.worker("memory") as worker:  # which drops its model to measure it
                memory = dict(worker.call(Requests.memory, factory.build)["columns"])
        with factory.worker("memory", load=factory.load_now()) as worker:
            if runs_model and not memory:
                memory = dict(worker.call(Requests.memory, factory.build)["columns"])
            else:
                worker.call(Requests.prepare, factory.build)
            facts = worker.call(Requests.described)["facts"]
            problem = worker.call(Requests.finish)["problem"]
            imported = worker.call(Requests.imported_code, str(self.folder) if self.folder else None)
        status = Status.MISMATCH if problem else Status.OK
        columns = {**memory, **fact_columns({name: facts[name] for name in _FACTS}), "status": status, "error": problem}
        return cast(Row, columns), imported


def _compile_to_bytecode(imported: list[ImportedModule], folder: Path) -> None:
    """Compiles the modules of an unpacked commit once, or each process would do it again."""
    for module in imported:
        file = Path(module["file"]).resolve()
        if file.suffix == ".py" and file.is_relative_to(folder):
            with suppress(OSError):
                py_compile.compile(str(file), quiet=2)
