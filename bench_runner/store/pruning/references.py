"""Finds the snapshots and the files that a store's results, signatures and plans refer to.

Both functions read through links, and raise `DamagedFile` or `OSError` if a file leaves the answer open.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from bench_runner.core.yaml_file import SafeLoader
from bench_runner.store.json_files import DamagedFile, names_in, read_json
from bench_runner.store.store import Store

_SNAPSHOT_ID = re.compile(rb"[0-9a-f]{12}")


def unnamed_snapshots(store: Store, snapshot_ids: set[str]) -> set[str]:
    """Those of the snapshots that no config, plan, submission, record, comparison or parquet file names.

    It searches the files' text, so that a damaged file or a later format still holds on to its snapshot.
    """
    unnamed = {snapshot_id.encode() for snapshot_id in snapshot_ids}
    for path in (*_plans(store), *_configs(store), *_records(store)):
        with suppress(FileNotFoundError):
            unnamed -= set(_SNAPSHOT_ID.findall(path.read_bytes()))
        if not unnamed:
            return set()
    return {snapshot_id.decode() for snapshot_id in unnamed} - _snapshots_in_tables(store)


def _snapshots_in_tables(store: Store) -> set[str]:
    """A table may be the only copy of its rows, and `reproduce --from` can run their snapshots."""
    import pyarrow.parquet  # which takes a while

    snapshot_ids = set()
    for name in names_in(store.root, prefix=store.results_path.name):
        try:
            with (store.root / name).open("rb") as file:
                table = pyarrow.parquet.ParquetFile(file).read(["snapshot"])
        except pyarrow.ArrowException:  # Nothing can run from it.
            continue
        for column in table.columns:
            snapshot_ids.update(column.unique().to_pylist())
    return snapshot_ids


def files_in_configs(store: Store) -> set[str]:
    """The real paths of what the configs may name. A saved program can be the model of another experiment."""
    texts: set[str] = set()
    workdirs = set()
    for content in _parsed_configs(store):
        for key, text in _texts(content):
            texts.add(text)
            if key == "workdir":
                workdirs.add(text)
    paths = (text for text in texts if "." in text or "/" in text)
    return {
        os.path.realpath(Path(workdir, path)) for path in paths if "\0" not in path for workdir in workdirs or ["."]
    }


def _parsed_configs(store: Store) -> Iterator[Any]:
    for path in _plans(store):
        if path.name in ("plan.json", "search.json"):
            yield read_json(path, ())
    for path in _configs(store):
        try:
            yield yaml.load(path.read_bytes(), SafeLoader)
        except FileNotFoundError:  # An imported experiment has none.
            continue
        except yaml.YAMLError:
            raise DamagedFile(path, "is damaged") from None


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yields each text in nested dicts and lists, after the key that holds it."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _texts(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, key)


def _plans(store: Store) -> Iterator[Path]:
    for sweep_id in names_in(store.sweeps_dir):
        folder = store.sweeps_dir / sweep_id
        yield from _json_files(folder)
        for number in names_in(folder / "slurm"):
            yield from _json_files(folder / "slurm" / number)


def _configs(store: Store) -> Iterator[Path]:
    for signature in store.signatures():
        if (store.experiments_dir / signature).is_dir():
            yield store.experiments_dir / signature / "config.yaml"


def _records(store: Store) -> Iterator[Path]:
    for signature in store.signatures():
        records = _json_files(store.runs_dir(signature))
        yield from (path for path in records if not path.name.endswith(".trace.json"))
    yield from _json_files(store.comparisons_dir)


def _json_files(folder: Path) -> Iterator[Path]:
    return (folder / name for name in names_in(folder) if name.endswith(".json"))
