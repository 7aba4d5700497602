"""Variants: swept keys that the user declares to be part of the setting. These functions take stored configs.

A variant is paired with, and verified against, its *original*: the same experiment with each such key's first value.
"""

import json
from collections.abc import Iterable
from typing import Any

from bench_runner.benchmarks.spec import STEP_SETTINGS
from bench_runner.config.registry import BENCHMARKS
from bench_runner.core import tree
from bench_runner.core.tree import Tree

_TRAINING_BENCHMARKS = ("train", "pipeline")
_DATA_SECTIONS = ("data", "data_stamp")
_STEP_SETTING_KEYS = {f"suite.{benchmark}.{name}" for benchmark in _TRAINING_BENCHMARKS for name in STEP_SETTINGS}


def step_settings(plain: Tree) -> dict[str, Any]:
    """Returns the settings of a training step that are on, by key.

    They are variants without being named, whose first value is to be off.
    """
    settings = {}
    for benchmark in _TRAINING_BENCHMARKS:
        options = plain["suite"].get(benchmark)
        if not options:
            continue
        for name in STEP_SETTINGS:
            if options.get(name):
                settings[f"suite.{benchmark}.{name}"] = options[name]
    return settings


def is_step_setting(key: str) -> bool:
    return key in _STEP_SETTING_KEYS


def is_data_key(key: str) -> bool:
    return tree.is_under(key, ("data",))


def without_unset_step_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the values without the step settings that are off."""
    return {key: value for key, value in values.items() if value is not None or not is_step_setting(key)}


def switched_off(plain: Tree, keys: Iterable[str]) -> Tree:
    """Returns a config with these keys of its suite set to null. With no keys, that is `plain` itself."""
    for key in keys:
        plain = plain | {"suite": tree.copy(plain["suite"])}
        tree.put(plain, key, None)
    return plain


def with_first_values(plain: Tree) -> Tree:
    """Returns the config that this one is a variant of, or else `plain` itself."""
    baseline = plain.get("baseline") or {}
    if baseline.get("sections"):
        plain = plain | baseline["sections"]
        plain["baseline"] = baseline | {"sections": None}
    named_in_variants = baseline.get("first_values") or {}
    return switched_off(plain, step_settings(plain).keys() - named_in_variants.keys())


def with_same_data(plain: Tree) -> Tree:
    """Returns the config with an original that reads this one's data, so that only its other variants are left."""
    baseline = plain["baseline"]
    sections = {key: value for key, value in (baseline["sections"] or {}).items() if key not in _DATA_SECTIONS}
    if "pins" in sections:
        pins = {key: pin for key, pin in sections.pop("pins").items() if not is_data_key(key)}
        pins |= {key: pin for key, pin in plain["pins"].items() if is_data_key(key)}
        if pins != plain["pins"]:
            sections["pins"] = pins
    return plain | {"baseline": baseline | {"sections": sections or None}}


def with_its_original(plain: Tree) -> list[Tree]:
    """Returns all configs whose code and files a measurement of this one uses."""
    original = with_first_values(plain)
    if original is plain:
        return [plain]
    return [plain, original]


def first_values(plain: Tree) -> dict[str, Any]:
    """Returns the first value of each key of `variants`, and of each step setting that is on."""
    named_in_variants = tree.get(plain, "baseline.first_values") or {}
    return dict.fromkeys(step_settings(plain)) | named_in_variants


def variant_values(plain: Tree, benchmark: str) -> dict[str, Any]:
    """Returns a config's values of the keys in which it differs from its original in this benchmark."""
    original = with_first_values(plain)
    times_data = BENCHMARKS.spec_or_base(benchmark).times_data()
    values = {}
    for key in first_values(plain):
        if is_data_key(key) and not times_data:
            continue
        is_of_another_benchmark = key.startswith("suite.") and not key.startswith(f"suite.{benchmark}.")
        if is_of_another_benchmark or tree.get(plain, key) == tree.get(original, key):
            continue
        if key == "model":
            values[key] = tree.get(plain, "model.label")
        elif key == "data":
            values |= _data_overrides(plain["data"], original["data"])
        else:
            values[key] = tree.get(plain, key)
    return values


def _data_overrides(data: Tree, first_data: Tree) -> dict[str, Any]:
    """Returns the source of a `data` section, and those of its keys that differ. A config keeps no file's name."""
    first = dict(tree.leaves(first_data, "data."))
    overrides = {"data": data["source"]}
    for key, value in tree.leaves(data, "data."):
        if key != "data.source" and value != first.get(key):
            overrides[key] = value
    return overrides


def as_typed(values: dict[str, Any]) -> str:
    """Returns keys and their values as they would be typed on the command line."""
    words = []
    for key, value in values.items():
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        words.append(f"{key}={text}")
    return " ".join(words)
