"""Checks a colleague's parquet file and takes it into the store. None of what it names is run."""

import re
from collections.abc import Sequence
from pathlib import Path

from bench_runner.config.keys import require_plugins
from bench_runner.config.signature import signature
from bench_runner.core.atomic import refusing_unwritable
from bench_runner.core.columns import Figures
from bench_runner.core.errors import UsageError
from bench_runner.core.limits import MAX_EXPERIMENTS
from bench_runner.core.row import Row
from bench_runner.status import Status
from bench_runner.store.merging import Merged, merge
from bench_runner.store.parquet.foreign import comparisons_beside, read_rows, with_series
from bench_runner.store.record import RunId
from bench_runner.store.rows import as_utf8
from bench_runner.store.selection import reading, with_planned_columns
from bench_runner.store.store import Store

_REQUIRED_COLUMNS = ("run_id", "sweep_id", "position", "started_at", "status")
_ID = re.compile(r"[A-Za-z0-9][\w-]{0,99}", re.ASCII)
_SIGNATURE = re.compile("[0-9a-f]{12}")
_MAX_ATTEMPTS = 10**6


def import_file(store: Store, path: Path) -> Merged:
    """Imports a results.parquet and the files beside it. If any row is refused, nothing is written."""
    if path.expanduser().resolve().parent == store.root.resolve() and path.name == store.results_path.name:
        raise UsageError(f"{path} is where this store keeps its own rows. Move the file elsewhere, and import that.")
    rows = read_rows(path, _REQUIRED_COLUMNS)
    comparisons = comparisons_beside(path)
    _check_names(path, rows, comparisons)
    with reading(path):
        rows = [with_planned_columns(row) for row in rows]
        _check_signatures(path, rows)
    with refusing_unwritable():
        return merge(store, with_series(path, rows), comparisons, source=as_utf8(str(path)))


def _check_names(path: Path, rows: Sequence[Row], comparisons: Sequence[Figures]) -> None:
    """Refuses ids and signatures that bench-runner would not have made, since they become paths in the store."""
    for number, row in enumerate(rows):
        column = _invalid_column(row)
        if column:
            raise UsageError(
                f"{path}: the {column} of row {number} is not one of bench-runner's. Nothing was imported."
            )
    for comparison in comparisons:
        signatures = (comparison["signature_a"], comparison["signature_b"])
        if not _ID.fullmatch(comparison["comparison_id"]) or not all(map(_SIGNATURE.fullmatch, signatures)):
            raise UsageError(f"The comparisons beside {path} have a name that is not ours. Nothing was imported.")


def _invalid_column(row: Row) -> str | None:
    """The first of the columns that identify a row whose value is wrong."""
    if not _SIGNATURE.fullmatch(row["signature"]):
        return "signature"
    if not _ID.fullmatch(row["sweep_id"] or ""):
        return "sweep_id"
    if row["position"] is None or not 0 <= row["position"] < MAX_EXPERIMENTS:
        return "position"
    if row["status"] not in list(Status):
        return "status"
    if row["status"] == Status.CANCELLED and not row["run_id"]:  # It never ran.
        return None
    run_id = RunId.parse(row["run_id"] or "")
    if run_id is None or run_id.attempt >= _MAX_ATTEMPTS:
        return "run_id"
    if run_id.sweep_id != row["sweep_id"] or run_id.position != row["position"]:
        return "run_id"
    if not row["started_at"]:
        return "started_at"
    return None


def _check_signatures(path: Path, rows: Sequence[Row]) -> None:
    for number, row in enumerate(rows):
        if signature(row["config"]) != row["signature"]:
            require_plugins(row["config"])  # Only they know which of their keys are hashed.
            raise UsageError(f"{path}: the config of row {number} does not give its signature. Nothing was imported.")
