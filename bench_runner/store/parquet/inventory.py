"""Finds out what the store holds of each sweep, without reading a record."""

import hashlib
import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache

from bench_runner.store.json_files import DamagedFile, names_in, read_ahead
from bench_runner.store.parquet import record_files
from bench_runner.store.parquet.record_files import list_records
from bench_runner.store.record import RunId
from bench_runner.store.rows import Entry, as_index, latest_entries, sweep_entries
from bench_runner.store.store import Store
from bench_runner.store.submission import Activity
from bench_runner.store.sweep import Sweep

_SMALL_PLAN_BYTES = 2**16
_MOST_READERS = 4


def _digest(files: Iterable[str]) -> str:
    return hashlib.sha256(os.fsencode("\n".join(sorted(files)))).hexdigest()[:16]


NO_RECORDS = _digest([])


@dataclass(frozen=True)
class Stamp:
    """While this stays the same, so do a sweep's rows."""

    activity: str | None  # of its plan and those who have worked on it. None if its folder is gone.
    records: str


@dataclass(frozen=True)
class SweepFiles:
    """A sweep, and how it stood at one moment."""

    sweep: Sweep | None
    activity: Activity | None
    stamp: Stamp
    files: list[str] | None = None  # None if they were not looked at
    positions: range | None = None  # if it stands for only these

    def is_idle_since(self, stamp: Stamp | None) -> bool:
        is_idle = self.activity is not None and not self.activity.is_live
        return is_idle and stamp is not None and stamp.activity == self.stamp.activity

    def count_if_large(self) -> int:
        """The positions of its plan, or 0 if that is plainly small."""
        with suppress(OSError, DamagedFile):
            if self.sweep and (self.sweep.folder / "plan.json").stat().st_size > _SMALL_PLAN_BYTES:
                return max(Sweep.load(self.sweep.folder).by_position, default=0) + 1
        return 0

    def entries(self, store: Store) -> Iterator[Entry]:
        assert self.files is not None
        names = [file.split("/")[:2] for file in self.files]
        read_ahead(f"{store.experiments_dir}/{signature}/runs/{name}" for signature, name in names)
        runs = [(run_id, signature) for signature, name in names if (run_id := RunId.parse(name.removesuffix(".json")))]
        index = as_index(sorted(runs))
        if self.sweep:
            try:
                # A sweep keeps its plan once it has read it, and a store's plans need not all fit in memory.
                sweep = _large_sweep(self.sweep, self.stamp) if self.positions else replace(self.sweep)
                yield from sweep_entries(store, sweep, index, self.activity, self.positions)
                return
            except DamagedFile as error:
                store.note_damage(error)
        for attempts in index.values():  # A record stands on its own, also without its sweep's folder.
            yield from latest_entries(store, attempts).values()


@lru_cache(1)
def _large_sweep(sweep: Sweep, stamp: Stamp) -> Sweep:
    """Its plan is read once for all of its ranges."""
    return replace(sweep)


def activities(store: Store) -> dict[str, SweepFiles]:
    """By sweep, oldest first, and with nothing yet on their records."""
    found = {}
    for sweep in store.sweeps():
        # The folders first: a command that starts after this look must change them for the next one.
        folders = [names_in(sweep.folder / "claims"), *_plan_and_jobs(sweep)]
        activity = working = None
        with suppress(DamagedFile):
            activity = Activity.of(sweep)
            working = (activity.is_claimed, [state.job.id for state in activity.live_jobs])
        found[sweep.id] = SweepFiles(sweep, activity, Stamp(_digest([repr([folders, working])]), ""))
    return found


def _plan_and_jobs(sweep: Sweep) -> Iterator[object]:
    with suppress(OSError):
        plan = (sweep.folder / "plan.json").stat()
        yield plan.st_size, plan.st_mtime_ns
    for submission in names_in(sweep.folder / "slurm"):
        yield names_in(sweep.folder / "slurm" / submission)


def take_inventory(store: Store, trusted: Mapping[str, Stamp] | None = None) -> dict[str, SweepFiles]:
    """Looks at every record, or with `trusted` only at those of sweeps that were worked on since those stamps."""
    sweeps = activities(store)
    if trusted is not None and all(key in sweeps for key, stamp in trusted.items() if stamp.activity):
        with suppress(DamagedFile):
            return _since(store, sweeps, trusted)
    with listing_records(store) as listed:
        files = listed()
    orphans = {key: SweepFiles(None, None, Stamp(None, "")) for key in sorted(files.keys() - sweeps.keys())}
    return {key: _with_files(holding, files[key]) for key, holding in (sweeps | orphans).items()}


def _since(store: Store, sweeps: dict[str, SweepFiles], trusted: Mapping[str, Stamp]) -> dict[str, SweepFiles]:
    stale = {key for key, holding in sweeps.items() if not holding.is_idle_since(trusted.get(key))}
    signatures = {one.signature for key in stale for one in Sweep.load(store.sweeps_dir / key).experiments}
    files = list_records(str(store.experiments_dir), signatures, stale)
    found = {
        key: _with_files(holding, files[key]) if key in stale else replace(holding, stamp=trusted[key])
        for key, holding in sweeps.items()
    }
    return found | {key: SweepFiles(None, None, stamp) for key, stamp in trusted.items() if key not in sweeps}


def _with_files(holding: SweepFiles, files: list[str]) -> SweepFiles:
    return SweepFiles(holding.sweep, holding.activity, Stamp(holding.stamp.activity, _digest(files)), files)


def readers_at_once() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_READERS)


@contextmanager
def listing_records(store: Store) -> Iterator[Callable[[], dict[str, list[str]]]]:
    """Looks at every record, in other processes. Yields the function that waits for each sweep's files."""
    top, shares = str(store.experiments_dir), readers_at_once()
    with ExitStack() as stack:
        processes = []
        for share in range(shares):
            command = [sys.executable, "-IS", record_files.__file__, top, str(share), str(shares)]
            processes.append(
                stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL))
            )
            stack.callback(processes[-1].kill)

        def files() -> dict[str, list[str]]:
            found: dict[str, list[str]] = defaultdict(list)
            for process in processes:
                printed = process.communicate()[0]
                if process.returncode:  # If it could not read a folder, this says which.
                    return list_records(top, store.signatures())
                for key, own in json.loads(printed).items():
                    found[key] += own
            return found

        yield files


def digests_of(files: Mapping[str, list[str]]) -> dict[str, str]:
    """The `Stamp.records` of each sweep that has any."""
    return {key: _digest(own) for key, own in files.items()}
