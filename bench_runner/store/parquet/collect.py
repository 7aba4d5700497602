"""Brings the parquet files up to date. Only the sweeps that have changed are read from their records."""

import gc
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from bench_runner.core.columns import Column, joined
from bench_runner.store.json_files import remove_abandoned
from bench_runner.store.parquet import arrow_tables
from bench_runner.store.parquet.arrow_tables import Table
from bench_runner.store.parquet.comparisons_file import collect_comparisons
from bench_runner.store.parquet.inventory import (
    NO_RECORDS,
    Stamp,
    SweepFiles,
    activities,
    digests_of,
    listing_records,
    take_inventory,
)
from bench_runner.store.parquet.ownership import has_lost_records, holds_more, keep_aside
from bench_runner.store.parquet.parquet_file import CannotCopy, EarlierFile, NextFile, Part, next_file
from bench_runner.store.parquet.readers import read_all
from bench_runner.store.parquet.reading import Read, in_portions
from bench_runner.store.store import Store

_MOST_ROUNDS = 3


class _NeedsColumns(Exception):
    """A row has a plug-in's column or a swept key that the file which is being written lacks."""

    def __init__(self, added: list[Column]) -> None:
        self.added = added


def collect(store: Store) -> int:
    """Checks every record's size and time, and returns the number of rows."""
    own = Store(store.root)  # whose notes of damage are dropped, since the parts have them
    own.notices = store.notices
    parts = _refresh_if_enough(own) if store.results_path.exists() else None
    if parts is None:
        parts = _collect(own, is_thorough=True)
    collect_comparisons(store)
    store.sweeps()  # notes those that are damaged
    store.damaged.update((message, None) for part in parts.values() for message in part.damage)
    return sum(part.count for part in parts.values())


def _refresh_if_enough(store: Store) -> dict[str, Part] | None:
    """Refreshes the files while other processes look at every record. None if that finds more to do."""
    with listing_records(store) as listed:
        parts = _collect(store, is_thorough=False)
        held = {key: part.stamp.records for key, part in parts.items() if part.stamp.records != NO_RECORDS}
        return parts if digests_of(listed()) == held and not any(part.damage for part in parts.values()) else None


def refresh(store: Store) -> None:
    """Looks only at the records of sweeps that a command or a job has worked on since the files were written."""
    _collect(store, is_thorough=False)


def _collect(store: Store, is_thorough: bool) -> dict[str, Part]:
    for _ in range(_MOST_ROUNDS):
        parts, has_written = _update_somehow(store, is_thorough)
        # A command that ended meanwhile may have written newer files, which ours have just replaced.
        if not has_written or all(
            key in parts and parts[key].stamp.activity == holding.stamp.activity
            for key, holding in activities(store).items()
        ):
            break
        is_thorough = False
    return parts


def _update_somehow(store: Store, is_thorough: bool) -> tuple[dict[str, Part], bool]:
    with closing(EarlierFile(store.results_path)) as earlier:
        added, may_copy = earlier.added, True
    while True:
        try:
            return _update(store, is_thorough, may_copy, added)
        except CannotCopy:
            may_copy = False
        except _NeedsColumns as needs:
            added = needs.added


def _update(store: Store, is_thorough: bool, may_copy: bool, added: list[Column]) -> tuple[dict[str, Part], bool]:
    """Returns the parts of results.parquet, and whether the files had to be written."""
    with _without_gc(), ExitStack() as stack:
        earlier = [
            stack.enter_context(closing(EarlierFile(path, schema)))
            for path, schema in (
                (store.results_path, arrow_tables.results_schema(added)),
                (store.samples_path, arrow_tables.SAMPLES),
                (store.telemetry_path, arrow_tables.TELEMETRY),
            )
        ]
        stamps = _shared_stamps(earlier) if may_copy else None
        if is_thorough and stamps and (parts := earlier[0].parts):  # A file that could not be read may be now.
            stamps = {key: stamp for key, stamp in stamps.items() if not parts[key].damage}
        inventory = take_inventory(store, None if is_thorough else stamps)
        is_current = stamps == {key: holding.stamp for key, holding in inventory.items()}
        if is_current and earlier[0].parts is not None and earlier[0].parts.keys() == inventory.keys():
            return earlier[0].parts, False
        is_lost = has_lost_records(store, earlier[0], inventory)
        for path in [file.path for file in earlier if holds_more(file, inventory) or is_lost]:
            store.notices.extend(filter(None, [keep_aside(path)]))
        remove_abandoned(store.root)
        files = [stack.enter_context(next_file(file, added)) for file in earlier]
        stale = {key: own for key, own in inventory.items() if not (stamps and stamps.get(key) == own.stamp)}
        portions = list(in_portions(stale.items()))
        _fill(
            store, files, inventory, stale, stack.enter_context(closing(read_all(store.root, portions, added))), added
        )
        for file in files:
            file.start_closing()
    return files[0].parts, True


@contextmanager
def _without_gc() -> Iterator[None]:
    """Records hold no cycles, and looking for them would take an eighth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _shared_stamps(files: Sequence[EarlierFile]) -> dict[str, Stamp] | None:
    """None unless all files have the same. A command may have been killed between two of them."""
    stamps = [None if file.parts is None else {key: part.stamp for key, part in file.parts.items()} for file in files]
    return stamps[0] if all(own == stamps[0] for own in stamps) else None


def _fill(
    store: Store,
    files: Sequence[NextFile],
    inventory: dict[str, SweepFiles],
    stale: Collection[str],
    reads: Iterator[Read],
    added: list[Column],
) -> None:
    """`reads` have the rows of the stale sweeps, in the inventory's order."""
    pieces = _by_sweep(reads, added)
    piece = next(pieces, None)
    for key, holding in inventory.items():
        if key not in stale:
            for file in files:
                file.copy_part(key)
            continue
        damage: dict[str, None] = {}
        while piece and piece[0] == key:
            for file, rows in zip(files, piece[1], strict=True):
                file.add(*rows)
            damage |= dict.fromkeys(piece[2])
            piece = next(pieces, None)
        for file in files:
            file.end_part(key, holding.stamp, list(damage))
        store.damaged |= damage


def _by_sweep(reads: Iterator[Read], added: list[Column]) -> Iterator[tuple[str, list[tuple[Table, range]], list[str]]]:
    for read in reads:
        if read.added != added:  # The rest may need others still, and one more round is enough.
            needed = [*read.added, *(column for later in reads for column in later.added)]
            raise _NeedsColumns(list(joined(needed).values()))
        ends = [0] * len(read.tables)
        for key, counts in read.counts.items():
            rows = [range(end, end + count) for end, count in zip(ends, counts, strict=True)]
            ends = [one.stop for one in rows]
            yield key, list(zip(read.tables, rows, strict=True)), read.damage[key]
