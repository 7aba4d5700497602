"""Measures two stored experiments against each other now, each with its own checkout and Python if it names them."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from bench_runner import tree
from bench_runner.analysis.comparison import Comparison, memory_ratio
from bench_runner.analysis.verdict import Ratio, confidence_for
from bench_runner.config import keys
from bench_runner.config.config import Config
from bench_runner.config.keys import keys_of
from bench_runner.errors import UsageError
from bench_runner.files.listing import Listings
from bench_runner.files.targets import checkout_of, split_target
from bench_runner.launch.listener import Listener
from bench_runner.launch.preflight import libraries_of
from bench_runner.measure.pairing import measure_pairs
from bench_runner.measure.subject import Site, Subject
from bench_runner.protocol import Requests
from bench_runner.snapshots.mirror import Mirror, Mirrors, config_to_run, git_columns
from bench_runner.specs.columns import ByColumn
from bench_runner.specs.devices import DeviceKind, kind_of
from bench_runner.specs.roles import Role
from bench_runner.status import Status
from bench_runner.store.rows import Row, experiment_of
from bench_runner.store.store import Store
from bench_runner.supervisor.free_gpus import gpus_in_place_of_first, seeing_only
from bench_runner.supervisor.machine import Devices
from bench_runner.supervisor.pool import WorkerPool
from bench_runner.supervisor.process import Deadline, WorkerFailed
from bench_runner.tree import Tree


def in_checkout(plain: Tree, checkout: Path | None) -> Tree:
    """The config with its code taken from the same places in another checkout."""
    if checkout is None:
        return plain
    checkout = checkout.expanduser().absolute()
    if not checkout.is_dir():
        raise UsageError(f"{checkout} is not a folder.")
    if not set(keys.runs_code(plain)) - {"model.trust_checkpoint", "model.name", "model.pickle"}:
        raise UsageError(f"{plain['model']['label']} has no code of yours, so a checkout would change nothing.")
    moved: Tree = tree.copy(plain)

    def move(path: Path) -> Path:
        top = checkout_of(path) or Path(plain["workdir"])
        return checkout / path.relative_to(top) if path.is_relative_to(top) else checkout / path.name

    for key in keys_of(plain).having(Role.FUNCTION):
        file, _, name = split_target(tree.get(plain, key) or "")
        if file:
            pinned = Path(split_target(plain["pins"][key])[1])
            own = move(file) if pinned.is_absolute() else checkout / pinned
            if not own.is_file():
                raise UsageError(f"{key}: {own} does not exist.")
            tree.put(moved, key, f"{own}:{name}")
    if root := plain["model"].get("root"):
        moved["model"]["root"] = str(move(Path(root)) if checkout_of(Path(root)) else checkout)
    workdir = move(Path(plain["workdir"]))
    moved["workdir"] = str(workdir if workdir.is_dir() else checkout)
    return moved


def compare_live(
    store: Store,
    pairs: Sequence[tuple[Row, Row | None]],
    pythons: Sequence[str | None],
    log: Path,
    listener: Listener,
    granted: DeviceKind | None = None,
) -> list[Comparison]:
    """The rows' configs say what to run, and A's how carefully. Their figures are not used."""
    whole = [(a, b) for a, b in pairs if b]
    for a, _ in whole:
        if experiment_of(a).config.suite[name := a["benchmark"]].is_one_pass:
            raise UsageError(f"{name} goes through its data once, so it cannot be paired. Compare it without --live.")
    listings = Listings()
    for pair in whole:
        for row in pair:
            listings.check(row["config"])
    preloads = libraries_of(experiment_of(row) for pair in whole for row in pair)
    with ExitStack() as stack:
        machines = {
            python: Devices(stack.enter_context(WorkerPool(preloads, python=python)), granted)
            for python in dict.fromkeys(pythons)
        }
        configs = [experiment_of(row).config for pair in whole for row in pair]
        chosen = gpus_in_place_of_first(machines[pythons[0]], configs, listener.note)
        machines = {python: stack.enter_context(seeing_only(one, chosen)) for python, one in machines.items()}
        mirrors = stack.enter_context(Mirrors(store, machines[pythons[0]].pool.scratch_dir))
        comparisons = []
        for pair in whole:
            listener.note(f"{pair[0]['signature']} {pair[0]['model']} {pair[0]['benchmark']}")
            sides = [
                _Side(row, machines[python], mirrors.of(row["config"].get("snapshot")))
                for row, python in zip(pair, pythons, strict=True)
            ]
            # One Python reserves for both, or the second would wait for the first. It must be one that sees the GPUs.
            holder = max(sides, key=lambda side: kind_of(side.device).is_accelerator)
            with holder.devices.reserved([device for side in sides for device in side.rank_devices], listener.note):
                comparisons.append(_compare(sides, log, confidence_for(len(whole))))
    return comparisons + [Comparison(a, None) for a, b in pairs if b is None]


@dataclass(frozen=True)
class _Side:
    row: Row
    devices: Devices
    mirror: Mirror | None

    @cached_property
    def config(self) -> Config:
        return config_to_run(self.row["config"], self.mirror)

    @property
    def device(self) -> str:
        return self.devices.resolve(self.config.device_of(self.row["benchmark"]))

    @property
    def rank_devices(self) -> list[str]:
        return self.devices.for_ranks(self.device, self.config.ranks_of(self.row["benchmark"]))

    def described_now(self) -> Row:
        code = git_columns(self.row["config"], self.mirror)
        forgotten = dict.fromkeys(("time_s", "peak_memory_bytes", "error", "git_commit", "git_dirty"))
        return self.row | forgotten | self.devices.describe(self.device) | code


def _compare(sides: Sequence[_Side], log: Path, confidence: float) -> Comparison:
    rows, configs = [side.row for side in sides], [side.config for side in sides]
    with ExitStack() as stack:
        deadline, subjects, fresh = Deadline(configs[0].timeout_s), [], []
        for one in sides:
            site = Site(one.devices.pool, one.device, log, deadline, one.mirror)
            subjects.append(stack.enter_context(Subject(one.config, one.row["benchmark"], site)))
            fresh.append(one.described_now() | _alone(subjects[-1]))
        a, b = fresh
        notes = [f"{name}: {row['status']}: {row['error']}" for name, row in (("A", a), ("B", b)) if row["error"]]
        if rows[0]["source_files"] != rows[1]["source_files"] and a["source_files"] == b["source_files"]:
            notes.append("The stored runs had different code, but both sides now run the same. Give --a-checkout.")
        if a["status"] != Status.OK or b["status"] != Status.OK:
            return Comparison(a, b, notes=notes)
        try:
            pairing = measure_pairs(subjects[0], subjects[1], configs[0].timing)
        except WorkerFailed as failure:
            return Comparison(a, b | {"status": failure.status, "error": str(failure)}, notes=[*notes, str(failure)])
    for side, row in enumerate(fresh):
        row["time_s"] = pairing.time_s(side)
    notes += filter(None, [pairing.unpaired_because])
    ratio = Ratio.of_pairs(pairing.ratios, confidence)
    return Comparison(a, b, ratio, memory_ratio(a, b), pairing.unpaired_because is None, notes)


def _alone(subject: Subject) -> Row:
    memory: ByColumn = {}
    try:
        if subject.options.runs_model and subject.config.optimize.has_own_allocator:
            with subject.worker("memory") as worker:  # which drops its model to measure it
                memory = worker.call(Requests.memory, subject.build)["columns"]
        with subject.worker("memory") as worker:
            if subject.options.runs_model and not memory:
                memory = worker.call(Requests.memory, subject.build)["columns"]
            else:
                worker.call(Requests.prepare, subject.build)
            facts = worker.call(Requests.described)["facts"]
            problem = worker.call(Requests.finish)["problem"]
    except WorkerFailed as failure:
        return {"status": failure.status, "error": str(failure), "source_files": None}
    known = {name: facts[name] for name in ("source_files", "threads")}
    return memory | known | {"status": Status.MISMATCH if problem else Status.OK, "error": problem}
