"""Finds out which sweeps have changed, from the names, sizes and times of their files. No record is read."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from bench_runner.store.json_files import DamagedFile, names_in
from bench_runner.store.record import RunId
from bench_runner.store.rows import RunIndex, as_index
from bench_runner.store.store import Store
from bench_runner.store.submission import Activity
from bench_runner.store.sweep import Sweep


def _digest(lines: Iterable[str]) -> str:
    return hashlib.sha256(os.fsencode("\n".join(sorted(lines)))).hexdigest()[:16]


NO_RECORDS = _digest([])


@dataclass(frozen=True)
class Stamp:
    """Two digests of a sweep's files. While they stay the same, so do its rows."""

    activity: str | None  # of its plan, and of the commands and jobs that have worked on it. None without its folder.
    records: str = ""  # of its records' names, sizes and times. Empty until they have been listed.


@dataclass(frozen=True)
class SweepFiles:
    """A sweep's files as they stood at one moment."""

    sweep: Sweep | None  # None if only its records are left
    activity: Activity | None  # None if that, or if the files on its jobs are damaged
    stamp: Stamp
    records: list[str] | None = None  # each as `signature/name/size/time`. None if they were not listed.

    def is_idle_since(self, stamp: Stamp | None) -> bool:
        """Whether no command or job has worked on the sweep since it had that stamp."""
        is_idle = self.activity is not None and not self.activity.is_live
        return is_idle and stamp is not None and stamp.activity == self.stamp.activity

    def with_records(self, records: list[str]) -> "SweepFiles":
        return replace(self, stamp=Stamp(self.stamp.activity, _digest(records)), records=records)

    def run_index(self) -> RunIndex:
        """The runs whose records were listed."""
        assert self.records is not None
        runs = []
        for record in self.records:
            signature, name, *_ = record.split("/")
            run_id = RunId.parse(name.removesuffix(".json"))
            if run_id:
                runs.append((run_id, signature))
        return as_index(sorted(runs))


Inventory = dict[str, SweepFiles]  # by sweep id, oldest first


def list_sweeps(store: Store) -> Inventory:
    """Every sweep that has a folder, with its activity. Its records are not listed."""
    inventory = {}
    for sweep in store.sweeps():
        # The folders come first: a command that starts after this look must change them for the next one.
        folders = [names_in(sweep.folder / "claims"), *_plan_and_jobs(sweep)]
        activity = None
        at_work = None
        with suppress(DamagedFile):
            activity = Activity.of(sweep)
            at_work = (activity.is_claimed, [state.job.id for state in activity.live_jobs])
        inventory[sweep.id] = SweepFiles(sweep, activity, Stamp(_digest([repr([folders, at_work])])))
    return inventory


def _plan_and_jobs(sweep: Sweep) -> Iterator[object]:
    with suppress(OSError):
        plan = (sweep.folder / "plan.json").stat()
        yield plan.st_size, plan.st_mtime_ns
    for submission in names_in(sweep.folder / "slurm"):
        yield names_in(sweep.folder / "slurm" / submission)


def take_inventory(store: Store, trusted: Mapping[str, Stamp] | None = None) -> Inventory:
    """Every sweep with its stamp, and after them the sweeps of which only records are left.

    A sweep that nobody has worked on since its stamp in `trusted` keeps that stamp, and its records are not listed.
    """
    sweeps = list_sweeps(store)
    if trusted is not None and all(sweep_id in sweeps for sweep_id, stamp in trusted.items() if stamp.activity):
        with suppress(DamagedFile):  # Without a plan, only a full listing finds a sweep's records.
            return _changed_since(store, sweeps, trusted)
    records = _list_records(store, store.signatures())
    for sweep_id in sorted(records.keys() - sweeps.keys()):
        sweeps[sweep_id] = SweepFiles(sweep=None, activity=None, stamp=Stamp(None))
    return {sweep_id: files.with_records(records[sweep_id]) for sweep_id, files in sweeps.items()}


def _changed_since(store: Store, sweeps: Inventory, trusted: Mapping[str, Stamp]) -> Inventory:
    worked_on = {sweep_id for sweep_id, files in sweeps.items() if not files.is_idle_since(trusted.get(sweep_id))}
    signatures = {
        experiment.signature
        for sweep_id in worked_on
        for experiment in Sweep.load(store.sweeps_dir / sweep_id).experiments
    }
    records = _list_records(store, signatures, worked_on)
    inventory = {}
    for sweep_id, files in sweeps.items():
        if sweep_id in worked_on:
            inventory[sweep_id] = files.with_records(records[sweep_id])
        else:
            inventory[sweep_id] = replace(files, stamp=trusted[sweep_id])
    for sweep_id, stamp in trusted.items():
        inventory.setdefault(sweep_id, SweepFiles(sweep=None, activity=None, stamp=stamp))
    return inventory


def _list_records(
    store: Store, signatures: Iterable[str], sweep_ids: Container[str] | None = None
) -> defaultdict[str, list[str]]:
    """The `SweepFiles.records` of these sweeps, or of all. It uses no pathlib, which is slower than the file system."""
    records = defaultdict(list)
    for signature in signatures:
        folder = f"{store.experiments_dir}/{signature}/runs/"
        with suppress(FileNotFoundError, NotADirectoryError):
            for name in os.listdir(folder):  # noqa: PTH208
                sweep_id = name.partition(".")[0]
                is_record = sweep_id and name.endswith(".json") and name.count(".") == 3
                if is_record and (sweep_ids is None or sweep_id in sweep_ids):
                    info = os.stat(folder + name)  # noqa: PTH116
                    records[sweep_id].append(f"{signature}/{name}/{info.st_size}/{info.st_mtime_ns}")
    return records
