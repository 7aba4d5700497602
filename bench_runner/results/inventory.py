"""Finds out what the store holds of each sweep, without reading a record."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from bench_runner.results.files import DamagedFile, names_in
from bench_runner.results.record import RunId
from bench_runner.results.store import Store
from bench_runner.results.submission import Activity
from bench_runner.results.sweep import Sweep
from bench_runner.results.table import Entry, RunIndex, latest_entries, sweep_entries

_RecordFile = tuple[str, str, int, int]  # its signature, name, size and time


@dataclass(frozen=True)
class Stamp:
    """While this stays the same, so do a sweep's rows."""

    activity: str | None  # of its plan and those who have worked on it. None if its folder is gone.
    records: str


@dataclass(frozen=True)
class Holding:
    """A sweep, and how it stood at one moment."""

    sweep: Sweep | None
    activity: Activity | None
    stamp: Stamp
    files: list[_RecordFile] | None = field(repr=False, default=None)  # None if they were not looked at

    def entries(self, store: Store) -> Iterator[Entry]:
        index: RunIndex = defaultdict(list)
        assert self.files is not None
        runs = ((RunId.parse(name.removesuffix(".json")), signature) for signature, name, *_ in self.files)
        for run_id, signature in sorted(run for run in runs if run[0]):
            assert run_id is not None
            index[run_id.sweep_id, run_id.position].append((signature, run_id))
        if self.sweep:
            try:
                # A sweep keeps its plan once it has read it, and a store's plans need not all fit in memory.
                yield from sweep_entries(store, Sweep.load(self.sweep.folder), index, self.activity)
                return
            except DamagedFile as error:
                store.note_damage(error)
        for attempts in index.values():  # A record stands on its own, also without its sweep's folder.
            yield from latest_entries(store, attempts).values()


def activities(store: Store) -> dict[str, Holding]:
    """By sweep, oldest first, and with nothing yet on their records."""
    found = {}
    for sweep in store.sweeps():
        # The folders first: a command that starts after this look must change them for the next one.
        folders = [names_in(sweep.folder / "claims"), *_plan_and_jobs(sweep)]
        try:
            activity = Activity.of(sweep)
            working = (activity.is_claimed, [state.job.id for state in activity.live_jobs])
        except DamagedFile:
            activity = working = None
        found[sweep.id] = Holding(sweep, activity, Stamp(_digest([folders, working]), ""))
    return found


def _plan_and_jobs(sweep: Sweep) -> Iterator[object]:
    with suppress(OSError):
        plan = (sweep.folder / "plan.json").stat()
        yield plan.st_size, plan.st_mtime_ns
    for submission in names_in(sweep.folder / "slurm"):
        yield names_in(sweep.folder / "slurm" / submission)


def take_inventory(store: Store, trusted: Mapping[str, Stamp] | None = None) -> dict[str, Holding]:
    """Looks at every record, or with `trusted` only at those of sweeps that were worked on since those stamps."""
    sweeps = activities(store)
    if trusted is not None and all(key in sweeps for key, stamp in trusted.items() if stamp.activity):
        with suppress(DamagedFile):
            return _since(store, sweeps, trusted)
    files = _record_files(store, store.signatures())
    orphans = {key: Holding(None, None, Stamp(None, "")) for key in sorted(files.keys() - sweeps.keys())}
    return {key: _with_files(holding, files[key]) for key, holding in (sweeps | orphans).items()}


def _since(store: Store, sweeps: dict[str, Holding], trusted: Mapping[str, Stamp]) -> dict[str, Holding]:
    found = {}
    for key, holding in sweeps.items():
        is_idle = holding.activity is not None and not holding.activity.is_live
        if is_idle and key in trusted and trusted[key].activity == holding.stamp.activity:
            found[key] = Holding(holding.sweep, holding.activity, trusted[key])
        else:
            signatures = {one.signature for one in Sweep.load(store.sweeps_dir / key).experiments}
            found[key] = _with_files(holding, _record_files(store, signatures, f"{key}.")[key])
    return found | {key: Holding(None, None, stamp) for key, stamp in trusted.items() if key not in sweeps}


def _with_files(holding: Holding, files: list[_RecordFile]) -> Holding:
    files.sort()
    return Holding(holding.sweep, holding.activity, Stamp(holding.stamp.activity, _digest(files)), files)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _record_files(store: Store, signatures: Iterable[str], prefix: str = "") -> dict[str, list[_RecordFile]]:
    """By sweep. With plain strings, since pathlib would take longer than the file system does."""
    files, top = defaultdict(list), str(store.experiments_dir)
    for signature in signatures:
        folder = f"{top}/{signature}/runs/"
        try:
            for name in os.listdir(folder):  # noqa: PTH208
                if name.endswith(".json") and name.count(".") == 3 and name[0] != "." and name.startswith(prefix):
                    info = os.stat(folder + name)  # noqa: PTH116
                    files[name.partition(".")[0]].append((signature, name, info.st_size, info.st_mtime_ns))
        except (FileNotFoundError, NotADirectoryError):
            continue
    return files
