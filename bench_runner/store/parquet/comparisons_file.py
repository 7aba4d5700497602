"""Rebuilds comparisons.parquet from the records of live comparisons."""

from contextlib import suppress

import pyarrow
import pyarrow.parquet

from bench_runner.core.atomic import replacing
from bench_runner.store.comparison_columns import COMPARISON_COLUMNS
from bench_runner.store.comparisons import comparison_files, load_comparisons
from bench_runner.store.json_files import FORMAT
from bench_runner.store.parquet.arrow_tables import table_of
from bench_runner.store.parquet.ownership import keep_aside
from bench_runner.store.parquet.parquet_file import FORMAT_KEY
from bench_runner.store.store import Store


def collect_comparisons(store: Store) -> None:
    """Again if another command has added one meanwhile, since its file may be the one that was replaced."""
    written: list[str] = []
    while (files := comparison_files(store)) != written:
        table = table_of(load_comparisons(store), COMPARISON_COLUMNS.values())
        if _holds_more(store):
            store.notices.extend(filter(None, [keep_aside(store.comparisons_path)]))
        with replacing(store.comparisons_path) as temporary:
            pyarrow.parquet.write_table(table.replace_schema_metadata({FORMAT_KEY: str(FORMAT)}), temporary)
        written = files


def _holds_more(store: Store) -> bool:
    with suppress(OSError, pyarrow.ArrowException, KeyError), store.comparisons_path.open("rb") as file:
        table = pyarrow.parquet.ParquetFile(file).read()
        held = {name.partition(".")[0] for name in comparison_files(store)}
        return not held.issuperset(table["comparison_id"].to_pylist()) or bool(
            set(table.column_names) - set(COMPARISON_COLUMNS)
        )
    return store.comparisons_path.exists()
