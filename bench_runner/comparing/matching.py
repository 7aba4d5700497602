"""Loads the stored rows that a side names, and finds which rows of A and B face each other."""

from dataclasses import dataclass, replace
from pathlib import Path

from bench_runner.comparing.sides import Side
from bench_runner.config.planning.groups import paths_of
from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.row import Row
from bench_runner.status import Status
from bench_runner.store.differences import swept_over_paths
from bench_runner.store.record import RunId
from bench_runner.store.rows import planned_row, signature_rows, sweep_rows
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep

_COMPARED_COLUMNS = ("status", "time_s", "time_low_s", "time_high_s", "processes")


@dataclass(frozen=True)
class SideRows:
    """The stored rows of one side, oldest first."""

    rows: list[Row]
    is_one_experiment: bool  # named by a signature or a run
    is_foreign: bool = False  # read from a parquet file

    def on_device(self, kind: str) -> "SideRows":
        """The rows of the one kind of device whose name contains `kind`."""
        names = sorted({row["device_name"] for row in self.rows} - {None})
        matching = [name for name in names if name == kind] or [name for name in names if kind.lower() in name.lower()]
        if len(matching) != 1:
            raise UsageError(f"{kind} does not name one kind of device. {nearest(kind, matching or names)}")
        return replace(self, rows=[row for row in self.rows if row["device_name"] in (matching[0], None)])

    def latest_to_run(self) -> list[Row]:
        """Of a signature's runs, the last row of each benchmark. The user's own goes before an imported one."""
        if not self.is_one_experiment:
            return self.rows
        imported_first = sorted(self.rows, key=lambda row: not row["imported_from"])
        return list({row["benchmark"]: row for row in imported_first}.values())

    def without_latest_run(self, name: str) -> "SideRows":
        """A's rows when a signature is compared with itself, which means its last run but one against its last."""
        earlier = [row for row in self.rows if row["run_id"] != self.rows[-1]["run_id"]]
        if not earlier:
            raise UsageError(f"{name} has fewer than two runs. Reproduce it first, or add --live.")
        return SideRows(earlier, self.is_one_experiment)


def load_rows(store: Store, side: Side) -> SideRows:
    rows = _rows_named(store, side.name)
    if side.device is None:
        return rows
    return rows.on_device(side.device)


def _rows_named(store: Store, reference: str) -> SideRows:
    if reference.endswith(".parquet") or Path(reference).is_file():
        from bench_runner.store.parquet.foreign import read_rows  # pyarrow takes a while to import

        rows = read_rows(Path(reference), also_required=_COMPARED_COLUMNS)
        rows.sort(key=lambda row: row["started_at"] or "")
        return SideRows(rows, is_one_experiment=False, is_foreign=True)
    run_id = RunId.parse(reference)
    sweep_or_signature = store.find(run_id.sweep_id if run_id else reference)
    if not isinstance(sweep_or_signature, Sweep):
        return SideRows(_rows_of_signature(store, sweep_or_signature), is_one_experiment=True)
    if run_id is None:
        return SideRows(sweep_rows(store, sweep_or_signature), is_one_experiment=False)
    experiment = sweep_or_signature.by_position.get(run_id.position)
    history = signature_rows(store, experiment.signature) if experiment else []
    rows = [row for row in history if row["run_id"] == reference]
    if not rows:
        raise UsageError(f"{store.root} has no run {reference}, or a later attempt has replaced it.")
    return SideRows(rows, is_one_experiment=True)


def _rows_of_signature(store: Store, signature: str) -> list[Row]:
    """Its measured rows, or its planned ones if it has never run."""
    if rows := signature_rows(store, signature):
        return rows
    experiment = store.load_experiment(signature)
    return [planned_row(experiment, benchmark, None, None) for benchmark in experiment.benchmarks]


def match(a: SideRows, b: SideRows, across_devices: bool) -> list[tuple[Row, Row | None]]:
    """The latest row of each experiment, benchmark and kind of device in A, with its counterpart in B."""
    # If each side has one experiment, those two are meant, whatever their signatures.
    by_signature = any(len({row["signature"] for row in side.rows}) != 1 for side in (a, b))
    by_paths = {signature for side in (a, b) if not side.is_one_experiment for signature in swept_over_paths(side.rows)}

    def key_of(row: Row) -> tuple[object, ...]:
        key: list[object] = [row["benchmark"]]
        if by_signature:
            key.append(row["signature"])
        if row["signature"] in by_paths:
            key.append(paths_of(row["config"]))
        if not across_devices:
            key.append(row["device_name"])
        return tuple(key)

    latest_a = {key_of(row): row for row in a.rows if row["status"] != Status.CANCELLED}
    latest_b = {key_of(row): row for row in b.rows if row["status"] != Status.CANCELLED}
    pairs = [(row, latest_b.get(key)) for key, row in latest_a.items()]
    if latest_a and not latest_b:  # B finished nothing, so all of A is missing from it.
        return pairs
    if not any(counterpart for _, counterpart in pairs):
        devices_a = _device_names(list(latest_a.values()))
        devices_b = _device_names(list(latest_b.values()))
        if latest_a and devices_a != devices_b and not across_devices:
            raise UsageError(
                f"A ran on {devices_a}, and B on {devices_b}. To compare those, add --a-device and --b-device."
            )
        raise UsageError("A and B have no experiment and benchmark in common. Compare two signatures instead.")
    if a.is_one_experiment and b.is_one_experiment:  # Naming two experiments asks only about what both have.
        return [(row, counterpart) for row, counterpart in pairs if counterpart]
    return pairs


def _device_names(rows: list[Row]) -> str:
    return ", ".join(sorted({str(row["device_name"]) for row in rows}))
