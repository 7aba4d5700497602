"""What differs between rows: in their settings, their environment and their model's source."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

from bench_runner.experiment import keys, tree
from bench_runner.experiment.groups import paths_of
from bench_runner.experiment.labels import READ_DATA
from bench_runner.results.columns import ENVIRONMENT
from bench_runner.results.table import Row

MAIN_SETTINGS = ("model", "batch_size", "chunk_size", "precision", "optimize")
_SHOWN_OTHERWISE = (
    *keys.SWEEP_WIDE,
    *("batch_size", "chunk_size", "precision", "optimize", "workdir", "pins", "snapshot", "profile"),
    *("model.label", "model.default_chunk_size", *keys.DERIVED, "model.training_length_s", "model.dora_signature"),
)
_PLACES = tuple(
    f"launcher.{name}" for name in ("partition", "constraint", "gres", "gpus_per_node", "nodelist", "cpus_per_task")
)


@cache
def _bears_on(benchmark: str, key: str) -> bool:
    if key.startswith("launcher."):
        return key in _PLACES
    if key.startswith("data."):
        return benchmark in READ_DATA
    if key.startswith("suite."):
        own = key.removeprefix(f"suite.{benchmark}.")
        return own != key and own not in ("batch_size", "chunk_size")
    return not tree.is_under(key, _SHOWN_OTHERWISE)


def setting(row: Row, key: str) -> Any:
    """One of `settings_of`, or None."""
    return (
        row[key] if key in MAIN_SETTINGS else tree.get(row["config"], key) if _bears_on(row["benchmark"], key) else None
    )


def settings_of(row: Row) -> dict[str, Any]:
    """The main settings by their labels, and every other config key that bears on this row."""
    others = {key: value for key, value in tree.leaves(row["config"]) if _bears_on(row["benchmark"], key)}
    return {name: row[name] for name in MAIN_SETTINGS} | others


def varying_keys(rows: Sequence[Row]) -> list[str]:
    """The keys that tell the rows apart. One model's or benchmark's own keys count only among its rows."""
    seen: dict[tuple[str, str], set[str]] = defaultdict(set)
    rows_with: dict[tuple[str, str], int] = defaultdict(int)
    rows_of_model: dict[str, int] = defaultdict(int)
    for row in rows:
        rows_of_model[row["model"]] += 1
        for key, value in settings_of(row).items():
            scope = row["model"] if key.startswith("model.") else ""
            seen[key, scope].add(repr(value))
            rows_with[key, scope] += 1
    varying = (
        key
        for (key, scope), values in seen.items()
        if len(values) > 1 or (scope and rows_with[key, scope] < rows_of_model[scope])
    )
    return list(dict.fromkeys(varying))


def varying_choices(rows: Sequence[Row]) -> list[str]:
    """Those of `varying_keys` that someone would choose between."""
    return [key for key in varying_keys(rows) if not tree.is_under(key, keys.EFFORT)]


def swept_over_paths(rows: Sequence[Row]) -> set[str]:
    """The signatures that one sweep has measured on several copies of their files."""
    paths: dict[tuple[str, str], set[str]] = defaultdict(set)
    for row in rows:
        paths[row["signature"], row["sweep_id"]].add(paths_of(row["config"]))
    return {signature for (signature, _), own in paths.items() if len(own) > 1}


def varying_paths(rows: Sequence[Row]) -> list[str]:
    """The keys that it takes, beside a signature, to tell those rows apart."""
    swept = swept_over_paths(rows)
    return [key for key in varying_keys([row for row in rows if row["signature"] in swept]) if key in keys.PINNED]


def changed_settings(old: Row, new: Row) -> dict[str, tuple[Any, Any]]:
    before, after = settings_of(old), settings_of(new)
    changed = [key for key in varying_keys([old, new]) if not tree.is_under(key, ("device", "launcher"))]
    return {key: (before.get(key), after.get(key)) for key in changed}


def changed_environment(old: Row, new: Row) -> dict[str, tuple[Any, Any]]:
    names = [column.name for column in ENVIRONMENT if column.name != "libraries"]
    changes = {name: (old[name], new[name]) for name in names if old[name] != new[name]}
    if None not in (old["threads"], new["threads"]) and old["threads"] != new["threads"]:
        changes["threads"] = (old["threads"], new["threads"])
    return changes | _changed_items(old["libraries"], new["libraries"])


def changed_sources(old: Row, new: Row) -> list[str]:
    """The modules of the model that were edited, added or removed."""
    return list(_changed_items(old["source_files"], new["source_files"]))


def _changed_items(old: dict[str, Any] | None, new: dict[str, Any] | None) -> dict[str, tuple[Any, Any]]:
    if old is None or new is None:
        return {}
    return {key: (old.get(key), new.get(key)) for key in {**old, **new} if old.get(key) != new.get(key)}
