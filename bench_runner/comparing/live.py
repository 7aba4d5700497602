"""A live session: holds the workers' pools, the unpacked commits and the log for one command's comparisons."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from bench_runner.comparing.checkouts import NotInCheckout, differing_model_file, in_checkout, with_files_from
from bench_runner.comparing.comparison import Comparison
from bench_runner.comparing.live_side import LiveSide
from bench_runner.comparing.measurement import measure_sides
from bench_runner.comparing.origin import Origin
from bench_runner.comparing.sides import LiveRow
from bench_runner.config.listing import Listings
from bench_runner.core.atomic import CannotWrite
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row
from bench_runner.devices.spec import DeviceKind, kind_of
from bench_runner.run.free_gpus import gpus_in_place_of_first, seeing_only
from bench_runner.run.listener import Listener
from bench_runner.run.machine import Devices
from bench_runner.run.preflight import libraries_of
from bench_runner.run.workers.pool import WorkerPool
from bench_runner.store.comparisons import ComparisonLog, save_comparison
from bench_runner.store.rows import experiment_of
from bench_runner.store.snapshots.unpacked import UnpackedSnapshots
from bench_runner.store.store import Store
from bench_runner.timing.sequential import StoppingRule


@dataclass
class LiveSession:
    """Measures pairs of rows against each other, and stores each comparison."""

    devices_a: Devices
    devices_b: Devices  # the same as A's, unless the sides have different Pythons
    snapshots: UnpackedSnapshots
    log: ComparisonLog
    listener: Listener
    _commit_folders: dict[tuple[Path, str | None], Path] = field(default_factory=dict)

    def compare(self, row_a: LiveRow, row_b: LiveRow, rule: StoppingRule | None, explains: bool = True) -> Comparison:
        """With no rule, only memory is measured. `explains` adds the check of B's output and a regression's profile."""
        a = self._side("A", row_a, self.devices_a)
        b = self._side("B", row_b, self.devices_b)
        _refuse_differing_model_files(a, b)
        # One Python reserves for both, or the second would wait for the first. It must be one that sees the GPUs.
        holder = max(a, b, key=lambda side: kind_of(side.device).is_accelerator)
        with holder.devices.reserved([*a.rank_devices, *b.rank_devices], self.listener.note):
            comparison = measure_sides(a, b, self.log.path, rule, explains)
        comparison = replace(comparison, id=self.log.next_id())
        for side in (a, b):
            if side.unpacked:
                side.unpacked.keep_written(self.log.path.with_suffix(".files") / side.name)
        try:
            save_comparison(self.log.store, comparison.as_line(rule.limit if rule else None))
        except CannotWrite as error:  # The figures still reach the screen.
            self.listener.note(f"warning: {error}")
        return comparison

    def _side(self, name: str, live_row: LiveRow, devices: Devices) -> LiveSide:
        origin = live_row.origin
        plain = live_row.row["config"]
        side = LiveSide(name=name, row=live_row.row, origin=origin, plain=plain, devices=devices)
        if not (origin and origin.commit):
            unpacked = self.snapshots.of(plain.get("snapshot"))
            return replace(side, unpacked=unpacked, folder=origin.checkout if origin else None)
        folder = self._commit_folder(origin)
        plain = plain | {"snapshot": None}
        try:
            plain_in_commit = with_files_from(folder, in_checkout(plain, folder), [origin.checkout])
        except NotInCheckout as error:
            obstacle = f"{origin} has no {error.file}. If that only builds the model, add --carry {error.file}"
            return replace(side, plain=plain, obstacle=obstacle)
        return replace(side, plain=plain_in_commit, folder=folder)

    def _commit_folder(self, origin: Origin) -> Path:
        """The folder with the files of the origin's commit. Each commit is unpacked once."""
        key = (origin.checkout, origin.commit)
        if key not in self._commit_folders:
            parent = Path(tempfile.mkdtemp(prefix="commit-", dir=self.devices_a.pool.scratch_dir))
            self._commit_folders[key] = origin.unpack(parent)
        return self._commit_folders[key]


def _refuse_differing_model_files(a: LiveSide, b: LiveSide) -> None:
    if a.row["signature"] != b.row["signature"] or not (a.folder and b.folder):
        return
    file = differing_model_file(a.row["config"], a.folder, b.folder)
    if file:
        raise UsageError(
            f"The two sides differ in {file}, and a signature holds the values of only one. "
            "Measure the model with each, and compare the two signatures."
        )


@contextmanager
def live_session(
    store: Store, rows: Sequence[Row], pythons: Sequence[str | None], listener: Listener, granted: DeviceKind | None
) -> Iterator[LiveSession]:
    """Yields a session that can measure these rows. `pythons` are A's and B's."""
    listings = Listings()
    experiments = list(map(experiment_of, rows))
    for row, experiment in zip(rows, experiments, strict=True):
        name = row["benchmark"]
        if experiment.config.suite[name].is_one_pass:
            raise UsageError(f"{name} goes through its data once, so it cannot be paired. Compare it without --live.")
        listings.check(row["config"])
    log = ComparisonLog.start(store)
    listener.note(f"Measuring A against B. log: {log.path}")
    python_a, python_b = pythons
    with ExitStack() as stack:
        by_python = {}
        for python in dict.fromkeys(pythons):
            pool = stack.enter_context(WorkerPool(libraries_of(experiments), python=python))
            by_python[python] = Devices(pool, granted)
        configs = [experiment.config for experiment in experiments]
        gpus = gpus_in_place_of_first(by_python[python_a], configs, listener.note)
        by_python = {python: stack.enter_context(seeing_only(devices, gpus)) for python, devices in by_python.items()}
        snapshots = stack.enter_context(UnpackedSnapshots(store, by_python[python_a].pool.scratch_dir))
        yield LiveSession(by_python[python_a], by_python[python_b], snapshots, log, listener)
