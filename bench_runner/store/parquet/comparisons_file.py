"""Rebuilds comparisons.parquet from the records of live comparisons."""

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
    """Writes the file, and again if another command has added a comparison meanwhile.

    That command's newer file may be the one that was just replaced.
    """
    written: list[str] = []
    while (files := comparison_files(store)) != written:
        table = table_of(load_comparisons(store), COMPARISON_COLUMNS.values())
        if _may_hold_more(store):
            keep_aside(store, store.comparisons_path)
        with replacing(store.comparisons_path) as temporary:
            pyarrow.parquet.write_table(table.replace_schema_metadata({FORMAT_KEY: str(FORMAT)}), temporary)
        written = files


def _may_hold_more(store: Store) -> bool:
    """Whether the existing file has a comparison or a column that the records lack, or cannot be read."""
    try:
        with store.comparisons_path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file).read()
        its_ids = set(table["comparison_id"].to_pylist())
        recorded_ids = {name.partition(".")[0] for name in comparison_files(store)}
    except FileNotFoundError:  # If one is there by now, another command has written it.
        return False
    except (OSError, pyarrow.ArrowException, KeyError):
        return store.comparisons_path.exists()
    return not (its_ids <= recorded_ids and set(table.column_names) <= set(COMPARISON_COLUMNS))
