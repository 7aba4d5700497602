"""The Python functions that read stored results."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas

from bench_runner.api.calling import StrPath, as_frame, reference_and_file, refresh_tables, warn_about
from bench_runner.store.importing import import_file
from bench_runner.store.parquet.comparisons_file import collect_comparisons
from bench_runner.store.parquet.index import whole_table
from bench_runner.store.selection import reading, select, select_from_file
from bench_runner.store.store import Store


def load(
    reference: StrPath | None = None, *, source: StrPath | None = None, output_dir: StrPath = "outputs"
) -> pandas.DataFrame:
    """The rows of a sweep, a signature or a parquet file, or with none of them those of the whole store.

    With `source`, a sweep or a signature is taken from that file.
    """
    store = Store(Path(output_dir))
    name, file = reference_and_file(reference, source)
    if file:
        with reading(file):
            return as_frame(store, select_from_file(file, name).rows)
    if name is not None:
        return as_frame(store, select(store, name).rows)
    table = whole_table(store)
    if table is None:
        return as_frame(store, select(store, None, everything=True).rows)
    warn_about(store)
    frame: pandas.DataFrame = table.to_pandas(split_blocks=False, self_destruct=True)
    return frame


def import_results(file: StrPath, *, output_dir: StrPath = "outputs") -> dict[str, Any]:
    """Merges someone else's results.parquet into the store. Returns the object of `import --format json`."""
    store = Store(Path(output_dir))
    merged = import_file(store, Path(file))
    refresh_tables(store)
    refresh_tables(store, collect_comparisons)
    warn_about(store)
    return asdict(merged)


def write_report(
    reference: StrPath | None = None,
    out: StrPath = "report.html",
    *,
    source: StrPath | None = None,
    output_dir: StrPath = "outputs",
) -> Path:
    """Writes the HTML report of a sweep, a signature or a parquet file, and returns its path.

    With none of them, it is that of your latest sweep.
    """
    from bench_runner.report.html import page

    path = Path(out).expanduser()
    name, file = reference_and_file(reference, source)
    store = Store(Path(output_dir), file)
    with reading(file):
        selection = select_from_file(file, name, with_samples=True) if file else select(store, name)
        page.write_report(store, selection, path)
    return path
