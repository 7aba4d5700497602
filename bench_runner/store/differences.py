"""What differs between rows: in their settings, their environment and their model's source."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from bench_runner.backends.spec import ModeSpec
from bench_runner.config.keys import has_role, own_keys
from bench_runner.config.planning.groups import paths_of, place_of
from bench_runner.config.registry import BENCHMARKS
from bench_runner.config.roles import Role
from bench_runner.core import tree
from bench_runner.core.columns import ENVIRONMENT
from bench_runner.core.row import Row
from bench_runner.core.tree import Tree

MAIN_SETTINGS = ("model", "batch_size", "chunk_size", "precision", "optimize")
_SHOWN_OTHERWISE = (
    *(key for role in (Role.SHARED, Role.FILLED_IN) for key in own_keys().having(role)),
    *own_keys().derived,
    *(f"optimize.{name}" for name in ModeSpec.model_fields),
    *("batch_size", "chunk_size", "precision", "workdir", "profile", "model.label"),
)
_PLACES = tuple(
    f"launcher.{name}" for name in ("partition", "constraint", "gres", "gpus_per_node", "nodelist", "cpus_per_task")
)


@cache
def _bears_on(benchmark: str, key: str) -> bool:
    if key.startswith("launcher."):
        return key in _PLACES
    if key.startswith("data."):
        return BENCHMARKS.spec_or_base(benchmark).reads_data
    if key.startswith("suite."):
        own = key.removeprefix(f"suite.{benchmark}.")
        return own != key and own not in ("batch_size", "chunk_size")
    return not tree.is_under(key, _SHOWN_OTHERWISE)


def setting(row: Row, key: str) -> Any:
    """One of `settings_of`, or None."""
    return (
        row[key] if key in MAIN_SETTINGS else tree.get(row["config"], key) if _bears_on(row["benchmark"], key) else None
    )


def settings_of(row: Row, sections: Tree | None = None) -> dict[str, Any]:
    """The main settings by their labels, and every other key of its config, or of these sections, that bears on it."""
    leaves = tree.leaves(row["config"] if sections is None else sections)
    others = {key: value for key, value in leaves if _bears_on(row["benchmark"], key)}
    return {name: row[name] for name in MAIN_SETTINGS} | others


@lru_cache(4096)
def _one_spelling(key: str, value: str) -> str:
    """A path may lead through a link, or through `..`."""
    return os.path.realpath(value) if value.startswith("/") and has_role(key, Role.LOCATION) else value


def varying_keys(rows: Sequence[Row]) -> list[str]:
    """The keys that tell the rows apart. One model's or benchmark's own keys count only among its rows."""
    seen: dict[tuple[str, str], set[str]] = defaultdict(set)
    rows_with: dict[tuple[str, str], int] = defaultdict(int)
    rows_of_model: dict[str, int] = defaultdict(int)
    differing = _differing_sections(rows)
    for row in rows:
        rows_of_model[row["model"]] += 1
        own = {name: section for name, section in row["config"].items() if name in differing}
        for key, value in settings_of(row, own).items():
            scope = row["model"] if key.startswith("model.") else ""
            seen[key, scope].add(repr(_one_spelling(key, value) if isinstance(value, str) else value))
            rows_with[key, scope] += 1
    varying = (
        key
        for (key, scope), values in seen.items()
        if len(values) > 1 or (scope and rows_with[key, scope] < rows_of_model[scope])
    )
    return list(dict.fromkeys(varying))


def _differing_sections(rows: Sequence[Row]) -> set[str]:
    """Of their configs. Most are the same in all rows, and need no closer look."""
    configs = list({id(row["config"]): row["config"] for row in rows}.values())
    names = {name for config in configs for name in config}
    return {name for name in names if _differ([config.get(name) for config in configs])}


def _differ(values: list[Any]) -> bool:
    return len(set(map(repr, {tree.spelling(value): value for value in values}.values()))) > 1


def varying_choices(rows: Sequence[Row]) -> list[str]:
    """Those of `varying_keys` that someone would choose between."""
    return [key for key in varying_keys(rows) if not tree.is_under(key, own_keys().having(Role.CARE))]


def swept_over_paths(rows: Sequence[Row]) -> set[str]:
    """The signatures that one sweep has measured on several copies of their files."""
    paths: dict[tuple[str, str], set[str]] = defaultdict(set)
    for row in rows:
        paths[row["signature"], row["sweep_id"]].add(paths_of(row["config"]))
    return {signature for (signature, _), own in paths.items() if len(own) > 1}


def varying_paths(rows: Sequence[Row]) -> list[str]:
    """The keys that it takes, beside a signature, to tell those rows apart."""
    swept = swept_over_paths(rows)
    return [key for key in varying_keys([row for row in rows if row["signature"] in swept]) if has_role(key, Role.PIN)]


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


def in_sections(rows: Sequence[Row]) -> dict[tuple[str, str, str | None], list[Row]]:
    """By model, benchmark and kind of device."""
    sections: dict[tuple[str, str, str | None], list[Row]] = {}
    found_at: dict[str, set[str]] = {}
    for row in rows:
        found_at.setdefault(place_of(row["config"]), set()).update(filter(None, [row["device_name"]]))
    for row in rows:  # One that never ran stands with those that were bound for the same place.
        likely = found_at[place_of(row["config"])]
        device = row["device_name"] or (next(iter(likely)) if len(likely) == 1 else None)
        sections.setdefault((row["model"], row["benchmark"], device), []).append(row)
    return sections
