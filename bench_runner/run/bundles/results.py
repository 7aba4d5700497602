"""The sender's rows as a bundle holds them: with the figures and the kind of machine, and without whose it is."""

import io
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from bench_runner.config.labels import model_label
from bench_runner.core.columns import Figures
from bench_runner.core.privacy import without_paths, without_secrets
from bench_runner.core.row import Row
from bench_runner.core.tree import Tree
from bench_runner.run.bundles.archive import Source
from bench_runner.run.bundles.manifest import RESULTS
from bench_runner.store.rows import Entry
from bench_runner.store.swept import extra_columns

_NAME_THE_SENDER = ("hostname", "device_uuid", "cuda_visible_devices", "artifact", "trace", "snapshot")
_TABLES = (RESULTS, "samples.parquet", "telemetry.parquet")


def shared_entry(entry: Entry, packed_config: Tree) -> Entry:
    """Returns a row with the bundle's config, and with no host, job, folder or secret in any column."""
    row = entry.row
    hosts = [host for host in (row["hostname"], row["slurm_node"]) if host]
    shared: Figures = {}
    for name, value in row.items():
        if name in _NAME_THE_SENDER or name.startswith("slurm_"):
            shared[name] = None
        else:
            shared[name] = without_paths(value)
    for name in ("error", "warnings"):
        if shared[name]:
            shared[name] = without_secrets(shared[name])
            for host in hosts:
                shared[name] = re.sub(rf"\b{re.escape(host)}\b", "HOST", shared[name])
    shared |= {"config": packed_config, "model": model_label(packed_config)}
    return replace(entry, row=cast(Row, shared))


def result_files(entries: Sequence[Entry]) -> dict[str, Source]:
    """Returns the parquet files of these rows, as a store has them."""
    import pyarrow.parquet  # which takes a while

    from bench_runner.store.parquet.arrow_tables import tables_of

    files = {}
    tables = tables_of(entries, extra_columns([entry.row for entry in entries]).values())
    for name, table in zip(_TABLES, tables, strict=True):
        file = io.BytesIO()
        pyarrow.parquet.write_table(table, file)
        files[name] = Source("results", file.getvalue())
    return files
