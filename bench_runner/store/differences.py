"""What differs between rows: in their settings, their environment and their model's source."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from bench_runner.backends.spec import ModeSpec
from bench_runner.config.helper_keys import helper_values, swept_helper_values
from bench_runner.config.keys import builtin_keys, has_role, is_users_key
from bench_runner.config.planning.groups import paths_of, place_of
from bench_runner.config.registry import BENCHMARKS
from bench_runner.config.roles import Role
from bench_runner.core import tree
from bench_runner.core.columns import ENVIRONMENT
from bench_runner.core.row import Row, value_of
from bench_runner.core.tree import Tree

Changes = dict[str, tuple[Any, Any]]  # the old and the new value, by name

MAIN_SETTINGS = ("model", "batch_size", "chunk_size", "precision", "optimize")
# The config keys that a main setting's label stands for, or that say nothing about a row.
_NOT_SETTINGS = (
    *(key for role in (Role.SHARED, Role.FILLED_IN) for key in builtin_keys().having(role)),
    *builtin_keys().derived,
    *(f"optimize.{name}" for name in ModeSpec.model_fields),
    *("batch_size", "chunk_size", "precision", "workdir", "profile", "model.label"),
)
PLACEMENT_KEYS = tuple(
    f"launcher.{name}" for name in ("partition", "constraint", "gres", "gpus_per_node", "nodelist", "cpus_per_task")
)


@cache
def _is_setting_of(benchmark: str, key: str) -> bool:
    """Whether a config key, other than the main settings, bears on this benchmark."""
    if key.startswith("launcher."):
        return key in PLACEMENT_KEYS
    if key.startswith("data."):
        spec = BENCHMARKS.spec_or_base(benchmark)
        return spec.reads_data or spec.generates or spec.replays_calls
    if key.startswith("suite."):
        prefix = f"suite.{benchmark}."
        return key.startswith(prefix) and key.removeprefix(prefix) not in ("batch_size", "chunk_size", "digest")
    return not tree.is_under(key, _NOT_SETTINGS)


def setting(row: Row, key: str) -> Any:
    """The value that `settings_of` has for this key, or that of a helper key, or None."""
    if key in MAIN_SETTINGS:
        return value_of(row, key)
    if is_users_key(key):
        return helper_values(row["config"]).get(key)
    if _is_setting_of(row["benchmark"], key):
        return tree.get(row["config"], key)
    return None


def settings_of(row: Row, sections: Tree | None = None) -> dict[str, Any]:
    """The labels of a row's main settings, and every other key that bears on it, in its config or in `sections`."""
    leaves = tree.leaves(row["config"] if sections is None else sections)
    others = {key: value for key, value in leaves if _is_setting_of(row["benchmark"], key)}
    return {name: value_of(row, name) for name in MAIN_SETTINGS} | others


def varying_keys(rows: Sequence[Row]) -> list[str]:
    """The swept helper keys and the settings that tell the rows apart."""
    swept_helpers = dict.fromkeys(key for row in rows for key in swept_helper_values(row["config"]))
    varying_helpers = [key for key in swept_helpers if _differ([setting(row, key) for row in rows])]
    return [*varying_helpers, *_varying_settings(rows)]


def _varying_settings(rows: Sequence[Row]) -> list[str]:
    """The settings that tell the rows apart. A model's or a benchmark's own keys count only among its rows."""
    # Both are by key and model. The model is "" for a key that is not the model's.
    spellings: dict[tuple[str, str], set[str]] = defaultdict(set)
    rows_with_key: dict[tuple[str, str], int] = defaultdict(int)
    differing = _differing_sections(rows)
    for row in rows:
        sections = {name: section for name, section in row["config"].items() if name in differing}
        for key, value in settings_of(row, sections).items():
            model = row["model"] if key.startswith("model.") else ""
            if isinstance(value, str):
                value = _with_real_path(key, value)
            spellings[key, model].add(repr(value))
            rows_with_key[key, model] += 1

    rows_of_model = Counter(row["model"] for row in rows)
    varying = []
    for (key, model), values in spellings.items():
        is_missing_in_some = bool(model) and rows_with_key[key, model] < rows_of_model[model]
        if len(values) > 1 or is_missing_in_some:
            varying.append(key)
    return list(dict.fromkeys(varying))


@lru_cache(4096)
def _with_real_path(key: str, value: str) -> str:
    """The value, or if it is a path the real one, since a path may lead through a link or through `..`."""
    if value.startswith("/") and has_role(key, Role.LOCATION):
        return os.path.realpath(value)
    return value


def _differing_sections(rows: Sequence[Row]) -> set[str]:
    """The config sections that are not the same in all rows. Most are the same, and need no closer look."""
    configs = list({id(row["config"]): row["config"] for row in rows}.values())
    names = {name for config in configs for name in config}
    return {name for name in names if _differ([config.get(name) for config in configs])}


def _differ(values: list[Any]) -> bool:
    # `spelling` is quick, but equal values may have several. `repr` decides among the few that are left.
    candidates = {tree.spelling(value): value for value in values}
    return len({repr(value) for value in candidates.values()}) > 1


def varying_choices(rows: Sequence[Row]) -> list[str]:
    """Those of `varying_keys` that someone would choose between. A helper key only stands for some of them."""
    replays = any(row["benchmark"] == "replay" or row.get("decoding") for row in rows)  # whose input is its work

    def is_choice(key: str) -> bool:
        return (replays and key == "verify.input") or not tree.is_under(key, builtin_keys().having(Role.CARE))

    return list(filter(is_choice, _varying_settings(rows)))


def swept_over_paths(rows: Sequence[Row]) -> set[str]:
    """The signatures that one sweep has measured on several copies of their files."""
    copies: dict[tuple[str, str], set[str]] = defaultdict(set)
    for row in rows:
        copies[row["signature"], row["sweep_id"]].add(paths_of(row["config"]))
    return {signature for (signature, _), paths in copies.items() if len(paths) > 1}


def varying_paths(rows: Sequence[Row]) -> list[str]:
    """The keys that it takes, beside a signature, to tell the rows of `swept_over_paths` apart."""
    signatures = swept_over_paths(rows)
    swept_rows = [row for row in rows if row["signature"] in signatures]
    return [key for key in varying_keys(swept_rows) if has_role(key, Role.PIN)]


def changed_settings(old: Row, new: Row) -> Changes:
    before = settings_of(old)
    after = settings_of(new)
    keys = [key for key in _varying_settings([old, new]) if not tree.is_under(key, ("device", "launcher"))]
    return {key: (before.get(key), after.get(key)) for key in keys}


def changed_environment(old: Row, new: Row) -> Changes:
    names = [column.name for column in ENVIRONMENT if column.name != "libraries"]
    if old["threads"] is not None and new["threads"] is not None:
        names.append("threads")
    before = {name: value_of(old, name) for name in names}
    after = {name: value_of(new, name) for name in names}
    return _changed_items(before, after) | _changed_items(old["libraries"], new["libraries"])


def changed_sources(old: Row, new: Row) -> list[str]:
    """The modules of the model that were edited, added or removed."""
    return list(_changed_items(old["source_files"], new["source_files"]))


def _changed_items(old: dict[str, Any] | None, new: dict[str, Any] | None) -> Changes:
    if old is None or new is None:
        return {}
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def in_sections(rows: Sequence[Row]) -> dict[tuple[str, str, str | None], list[Row]]:
    """The rows by model, benchmark and kind of device.

    A row that never ran stands with those that were bound for the same place, if they all met one kind of device.
    """
    devices_at: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        if row["device_name"]:
            devices_at[place_of(row["config"])].add(row["device_name"])
    only_device_at = {place: devices.pop() for place, devices in devices_at.items() if len(devices) == 1}

    sections: dict[tuple[str, str, str | None], list[Row]] = {}
    for row in rows:
        device = row["device_name"] or only_device_at.get(place_of(row["config"]))
        sections.setdefault((row["model"], row["benchmark"], device), []).append(row)
    return sections
