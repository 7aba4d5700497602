"""Measures two stored experiments against each other now, each with its own code and Python if it names them."""

import py_compile
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from bench_runner.comparing.blame import profiles_in_turns
from bench_runner.comparing.checkouts import NotInCheckout, Origin, differing_own_config, in_checkout, with_own_files
from bench_runner.comparing.comparison import Comparison, memory_ratio
from bench_runner.comparing.culprits import hungrier_parts, slower_parts
from bench_runner.config.baseline import on_one_rank, variant_of
from bench_runner.config.config import Config, Timing
from bench_runner.config.listing import Listings
from bench_runner.core.atomic import CannotWrite
from bench_runner.core.columns import Figures
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row
from bench_runner.core.tree import Tree
from bench_runner.devices.spec import DeviceKind, kind_of
from bench_runner.protocol import ImportedModule, Requests
from bench_runner.run.free_gpus import gpus_in_place_of_first, seeing_only
from bench_runner.run.listener import Listener
from bench_runner.run.machine import Devices
from bench_runner.run.preflight import libraries_of
from bench_runner.run.workers.factory import RunContext, WorkerFactory
from bench_runner.run.workers.pool import WorkerPool
from bench_runner.run.workers.process import Deadline, WorkerFailed
from bench_runner.status import Status
from bench_runner.store.comparisons import ComparisonLog, save_comparison
from bench_runner.store.record import now
from bench_runner.store.rows import experiment_of
from bench_runner.store.snapshots.mirror import Mirror, Mirrors, config_to_run, git_columns
from bench_runner.store.store import Store
from bench_runner.timing.figures import fact_columns
from bench_runner.timing.pairing import UNEVEN, Pairing, measure_pairs
from bench_runner.timing.sequential import StoppingRule
from bench_runner.verify.verification import verify

_BUSY, _FEW_STEPS = 0.25, 10
_FORGOTTEN = dict.fromkeys(("time_s", "peak_memory_bytes", "memory_parts", "error", "git_commit", "git_dirty"))


@dataclass(frozen=True)
class _Entrant:
    name: str  # A or B
    row: Row  # Its `origin`, if it has one, says where its code is to come from.
    plain: Tree  # with the paths of that code
    devices: Devices
    mirror: Mirror | None = None
    folder: Path | None = None  # with the origin's files

    @cached_property
    def config(self) -> Config:
        return config_to_run(self.plain, self.mirror)

    @property
    def origin(self) -> Origin | None:
        return self.row.get("origin")

    @property
    def device(self) -> str:
        return self.devices.resolve(self.config.device_of(self.row["benchmark"]))

    @property
    def rank_devices(self) -> list[str]:
        return self.devices.for_ranks(self.device, self.config.ranks_of(self.row["benchmark"]))

    def subject(self, log: Path, deadline: Deadline) -> WorkerFactory:
        top = self.folder and (self.mirror.twin(self.folder) if self.mirror else self.folder)
        first = [str(top / name) for name in self.origin.import_from] if top and self.origin else []
        site = RunContext(
            self.devices.pool,
            self.device,
            log,
            deadline,
            self.mirror,
            import_first=first,
            copy_top=self.folder.parent if self.folder and self.origin and self.origin.commit else None,
        )
        return WorkerFactory(self.config, self.row["benchmark"], site)

    def described_now(self) -> Row:
        commit = self.origin and self.origin.commit
        code = {"git_commit": commit, "git_dirty": False} if commit else git_columns(self.plain, self.mirror)
        about = {
            "ref": self.origin and self.origin.ref,
            "code": (self.origin and not commit and str(self.origin)) or None,
        }
        built_from = {key: self.plain["model"][key] for key in ("contents", "arguments") if key in self.plain["model"]}
        about["config"] = self.row["config"] | {
            "model": self.row["config"]["model"] | built_from,
            "pins": self.plain["pins"],
        }
        return self.row | _FORGOTTEN | self.devices.describe(self.device) | code | about | {"started_at": now()}


@dataclass
class LiveSession:
    """The machine, for one command's comparisons."""

    machines: Sequence[Devices]  # A's and B's
    mirrors: Mirrors
    log: ComparisonLog
    listener: Listener
    _unpacked: dict[tuple[Path, str], Path] = field(default_factory=dict)

    def compare(self, a: Row, b: Row, question: StoppingRule | None, explains: bool = True) -> Comparison:
        """The rows' configs say what to run, and how carefully. With no question, only memory is measured."""
        sides = [self._entrant(*own) for own in zip("AB", (a, b), self.machines, strict=True)]
        folders = [side.folder for side in sides if side.folder]
        is_one_config = a["signature"] == b["signature"] and len(folders) == 2
        if is_one_config and (file := differing_own_config(a["config"], folders)):
            raise UsageError(
                f"The two sides differ in {file}, and a signature holds the values of only one. "
                "Measure the model with each, and compare the two signatures."
            )
        # One Python reserves for both, or the second would wait for the first. It must be one that sees the GPUs.
        holder = max(sides, key=lambda side: kind_of(side.device).is_accelerator)
        with holder.devices.reserved([one for side in sides for one in side.rank_devices], self.listener.note):
            comparison = replace(_compare(sides, self.log.path, question, explains), id=self.log.next_id())
        for side in sides:
            if side.mirror:
                side.mirror.keep_written(self.log.path.with_suffix(".files") / side.name)
        try:
            save_comparison(self.log.store, comparison.as_line(question.limit if question else None))
        except CannotWrite as error:  # The figures still reach the screen.
            self.listener.note(f"warning: {error}")
        return comparison

    def _entrant(self, name: str, row: Row, devices: Devices) -> _Entrant:
        origin: Origin | None = row.get("origin")
        if not (origin and origin.commit):
            mirror = self.mirrors.of(row["config"].get("snapshot"))
            return _Entrant(name, row, row["config"], devices, mirror, origin.checkout if origin else None)
        if (key := (origin.checkout, origin.commit)) not in self._unpacked:
            parent = Path(tempfile.mkdtemp(prefix="commit-", dir=self.machines[0].pool.scratch_dir))
            self._unpacked[key] = origin.unpack(parent)
        plain = row["config"] | {"snapshot": None}
        try:
            folder = self._unpacked[key]
            own = with_own_files(in_checkout(plain, folder), [origin.checkout], folder)
            return _Entrant(name, row, own, devices, None, folder)
        except NotInCheckout as error:
            lacks = f"{origin} has no {error.file}. If that only builds the model, add --carry {error.file}"
            return _Entrant(name, row | {"lacks": lacks}, plain, devices)


@contextmanager
def open_arena(
    store: Store, rows: Sequence[Row], pythons: Sequence[str | None], listener: Listener, granted: DeviceKind | None
) -> Iterator[LiveSession]:
    listings, experiments = Listings(), list(map(experiment_of, rows))
    for row, experiment in zip(rows, experiments, strict=True):
        if experiment.config.suite[name := row["benchmark"]].is_one_pass:
            raise UsageError(f"{name} goes through its data once, so it cannot be paired. Compare it without --live.")
        listings.check(row["config"])
    log = ComparisonLog.start(store)
    listener.note(f"Measuring A against B. log: {log.path}")
    with ExitStack() as stack:
        machines = {
            python: Devices(stack.enter_context(WorkerPool(libraries_of(experiments), python=python)), granted)
            for python in dict.fromkeys(pythons)
        }
        chosen = gpus_in_place_of_first(machines[pythons[0]], [one.config for one in experiments], listener.note)
        machines = {python: stack.enter_context(seeing_only(one, chosen)) for python, one in machines.items()}
        mirrors = stack.enter_context(Mirrors(store, machines[pythons[0]].pool.scratch_dir))
        yield LiveSession([machines[python] for python in pythons], mirrors, log, listener)


def _compare(sides: Sequence[_Entrant], log: Path, question: StoppingRule | None, explains: bool) -> Comparison:
    timing = max((side.config.timing for side in sides), key=lambda own: own.budget_s)
    limit_s = sides[0].config.timeout_s
    with ExitStack() as stack:
        deadline, notes = Deadline(limit_s and limit_s + timing.budget_s), list[str]()
        subjects = [stack.enter_context(side.subject(log, deadline)) for side in sides]
        a, b = (side.described_now() | _alone(side, own, notes) for side, own in zip(sides, subjects, strict=True))
        if explains and question and b["status"] == Status.OK:
            a, b = _verified(a, b, subjects, notes)
        notes += [f"{name}: {row['status']}: {row['error']}" for name, row in (("A", a), ("B", b)) if row["error"]]
        notes += _on_equal_code(sides, a, b)
        if a["status"] != Status.OK or b["status"] != Status.OK:
            return Comparison(a, b, notes=notes)
        comparison = Comparison(a, b, None, memory_ratio(a, b), notes=notes)
        if question:
            comparison = _timed(comparison, subjects, timing, question)
        if explains and subjects[0].options.runs_model and subjects[0].ranks == 1:
            return _with_culprits(comparison, subjects, question.limit if question else None)
        return comparison


def _verified(a: Row, b: Row, subjects: Sequence[WorkerFactory], notes: list[str]) -> tuple[Row, Row]:
    """A faster B is no gain if its setting now gives another output than its own eager fp32."""
    if not (found := _verification_of(subjects[1], b)):
        return a, b
    # Whoever switched the check off may know that it fails, or cannot run.
    if not subjects[1].config.verify.enabled and (a["status"] != Status.OK or _verification_of(subjects[0], a)):
        notes.append(f"Both sides fail their check, which is switched off: {found['error']}")
        return a, b
    return a, b | found


def _verification_of(subject: WorkerFactory, row: Row) -> Figures | None:
    """The columns of a failure, if it is one."""
    config, benchmark = subject.config, subject.benchmark
    differs = config.has_step_settings or variant_of(config, benchmark) or not config.setting.is_out_of_the_box
    if not (subject.options.verifies and differs):
        return None
    with WorkerFactory(on_one_rank(config, benchmark, row["threads"]), benchmark, subject.site) as single:
        verification = verify(single if subject.ranks > 1 else subject, row)
    return {"status": verification.status, "error": verification.problem} if verification.problem else None


def _timed(
    comparison: Comparison, subjects: Sequence[WorkerFactory], timing: Timing, question: StoppingRule
) -> Comparison:
    a, b, notes = comparison.a, comparison.b or {}, comparison.notes
    try:
        pairing = measure_pairs(subjects[0], subjects[1], timing, question)
    except WorkerFailed as failure:
        return Comparison(a, b | {"status": failure.status, "error": str(failure)}, notes=[*notes, str(failure)])
    a, b = a | {"time_s": pairing.time_s(0)}, b | {"time_s": pairing.time_s(1)}
    ratios = [pair.total if pairing.ratio.typical else pair.typical for pair in pairing.pairs]
    is_paired = pairing.unpaired_because is None
    return Comparison(a, b, pairing.ratio, comparison.memory_ratio, is_paired, [*notes, *_on_pairing(pairing)], ratios)


def _on_equal_code(sides: Sequence[_Entrant], a: Row, b: Row) -> Iterator[str]:
    was_different = sides[0].row["source_files"] != sides[1].row["source_files"]
    if was_different and a["source_files"] and a["source_files"] == b["source_files"] and not sides[0].origin:
        yield "The stored runs had different code, but both sides now run the same. Give --a-ref or --a-checkout."


def _on_pairing(pairing: Pairing) -> Iterator[str]:
    if pairing.unpaired_because:
        yield pairing.unpaired_because
    if pairing.ratio.typical:
        yield f"{UNEVEN} so B/A is of all together. A typical step's is {pairing.ratio.typical:.3f}."
    if pairing.disturbed_share > _BUSY:
        yield "Other programs were using the cores. The time that they took is left out."
    if (steps := max(len(a) for a, _ in pairing.seconds)) < _FEW_STEPS:
        yield f"Each process took at most {steps} timed steps, so a step that is slow less often could not be seen."


def _with_culprits(comparison: Comparison, subjects: Sequence[WorkerFactory], limit: float | None) -> Comparison:
    a, b, ratio = comparison.a, comparison.b or {}, comparison.ratio
    is_slower, is_hungrier = comparison.is_slower(limit or 0), comparison.is_hungrier(limit)
    if not (is_slower or is_hungrier):
        return comparison
    try:
        rounds = profiles_in_turns(
            subjects[0], subjects[1], a["time_s"] if is_slower else None, bool(ratio and ratio.typical)
        )
    except WorkerFailed as failure:
        return replace(comparison, notes=[*comparison.notes, f"The profile that would explain it failed: {failure}"])
    found = slower_parts(rounds, a["time_s"] * (ratio.estimate - 1)) if ratio and is_slower else []
    if is_hungrier:
        added = b["peak_memory_bytes"] - a["peak_memory_bytes"]
        found += hungrier_parts(rounds, (a["memory_parts"], b["memory_parts"]), added)
    return replace(comparison, culprits=found)


def _alone(side: _Entrant, subject: WorkerFactory, notes: list[str]) -> Row:
    memory: Figures = {}
    try:
        if "lacks" in side.row:
            raise WorkerFailed(Status.ERROR, side.row["lacks"])
        if subject.options.runs_model and subject.config.optimize.has_own_allocator:
            with subject.worker("memory") as worker:  # which drops its model to measure it
                memory = worker.call(Requests.memory, subject.build)["columns"]
        with subject.worker("memory", load=subject.load_now()) as worker:
            if subject.options.runs_model and not memory:
                memory = worker.call(Requests.memory, subject.build)["columns"]
            else:
                worker.call(Requests.prepare, subject.build)
            facts = worker.call(Requests.described)["facts"]
            problem = worker.call(Requests.finish)["problem"]
            imported = worker.call(Requests.imported_code, str(side.folder) if side.folder else None)
    except WorkerFailed as failure:
        return {"status": failure.status, "error": str(failure), "source_files": None, "source_hash": None}
    known = fact_columns({name: facts[name] for name in ("source_files", "threads", "weights")}) | {
        "imported": _checked(side, imported, notes)
    }
    return memory | known | {"status": Status.MISMATCH if problem else Status.OK, "error": problem}


def _checked(side: _Entrant, imported: list[ImportedModule], notes: list[str]) -> dict[str, str]:
    """Each module's file, from the top of the side's checkout if it lies there."""
    for one in imported if side.mirror else ():
        one["file"] = one["file"].removeprefix(str(side.mirror and side.mirror.top))
    if not (side.origin and side.folder):
        return {one["module"]: one["file"] for one in imported}
    has_own_files = Path(side.plain["model"].get("config") or "/").is_relative_to(side.folder)
    notes += side.origin.check(side.name, side.folder, imported, has_own_files)
    for file in (Path(one["file"]).resolve() for one in imported if side.origin.commit):
        if file.suffix == ".py" and file.is_relative_to(side.folder):
            with suppress(OSError):  # Or each process would compile it again.
                py_compile.compile(str(file), quiet=2)
    return {one["module"]: one["file"].removeprefix(f"{side.folder}/") for one in imported}
