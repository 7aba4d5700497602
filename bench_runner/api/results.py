"""The Python functions that read stored results."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas

from bench_runner.api.calling import StrPath, as_frame, reference_and_file, refresh_tables, warn_about
from bench_runner.core.errors import UsageError, nearest
from bench_runner.report.paper.formats import FORMATS, table_text
from bench_runner.report.paper.table import make_table
from bench_runner.report.text import split_at_commas
from bench_runner.store.conditions import check_key
from bench_runner.store.importing import import_file
from bench_runner.store.parquet.comparisons_file import collect_comparisons
from bench_runner.store.parquet.index import whole_table
from bench_runner.store.selection import Selection, reading, select, select_from_file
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
    store, selection = _select(reference, source, output_dir, with_samples=True)
    with reading(selection.file):
        page.write_report(store, selection, path)
    return path


def format_table(
    reference: StrPath | None = None,
    *,
    format: str = "latex",
    columns: str | Sequence[str] = (),
    pivot: str | None = None,
    where: str | Sequence[str] = (),
    sort: str | Sequence[str] = (),
    source: StrPath | None = None,
    output_dir: StrPath = "outputs",
) -> str:
    """Returns the [table for a paper](../guides/papers.md) that `show --format latex` or `markdown` prints.

    With no `reference`, it is that of your latest sweep.
    """
    if format not in FORMATS:
        raise UsageError(f"There is no format {format}. {nearest(format, FORMATS)}")
    store, selection = _select(reference, source, output_dir)
    names = split_at_commas(_as_list(columns))
    with reading(selection.file):
        for name in names:
            check_key(name, selection.rows)
        rows = selection.where(_as_list(where)).sorted_by(split_at_commas(_as_list(sort))).rows
        text = table_text(make_table(rows, names, pivot, keeps_order=bool(sort)), format)
    warn_about(store)
    return text


def write_figure(
    reference: StrPath | None = None,
    out: StrPath = "figure.pdf",
    *,
    x: str,
    y: str,
    by: str | None = None,
    where: str | Sequence[str] = (),
    source: StrPath | None = None,
    output_dir: StrPath = "outputs",
) -> Path:
    """Draws the column `y` against the key or column `x` as [a figure](../guides/papers.md), and returns its path.

    `out` ends in .pdf, .svg or .png. With no `reference`, it is of your latest sweep.
    """
    from bench_runner.report.paper import figure, plot

    path = Path(out).expanduser()
    store, selection = _select(reference, source, output_dir)
    with reading(selection.file):
        figure.write_figure(plot.make_plot(selection.where(_as_list(where)).rows, x, y, by), path)
    warn_about(store)
    return path


def _select(
    reference: StrPath | None, source: StrPath | None, output_dir: StrPath, with_samples: bool = False
) -> tuple[Store, Selection]:
    name, file = reference_and_file(reference, source)
    store = Store(Path(output_dir), file)
    with reading(file):
        return store, select_from_file(file, name, with_samples) if file else select(store, name)


def _as_list(values: str | Sequence[str]) -> Sequence[str]:
    return [values] if isinstance(values, str) else values
