"""Takes a colleague's parquet file into the store. None of what it names is run."""

from pathlib import Path

from bench_runner.config.keys import require_plugins
from bench_runner.config.signature import signature
from bench_runner.core.atomic import refusing_unwritable
from bench_runner.core.errors import UsageError
from bench_runner.store.merging import Merged, check_names, merge
from bench_runner.store.parquet.foreign import comparisons_beside, read_rows, with_series
from bench_runner.store.selection import completed, reading
from bench_runner.store.store import Store

_REQUIRED = ("run_id", "sweep_id", "position", "started_at", "status")


def import_file(store: Store, path: Path) -> Merged:
    if path.expanduser().resolve().parent == store.root.resolve() and path.name == store.results_path.name:
        raise UsageError(f"{path} is where this store keeps its own rows. Move the file elsewhere, and import that.")
    rows, comparisons = read_rows(path, _REQUIRED), comparisons_beside(path)
    check_names(str(path), rows, comparisons)
    with reading(path):
        rows = list(map(completed, rows))
        for number, row in enumerate(rows):
            if signature(row["config"]) != row["signature"]:
                require_plugins(row["config"])  # Only they know which of their keys are hashed.
                raise UsageError(
                    f"{path}: the config of row {number} does not give its signature. Nothing was imported."
                )
    with refusing_unwritable():
        return merge(store, with_series(path, rows), comparisons, str(path).encode(errors="backslashreplace").decode())
