"""Variants: swept keys that the user declares to be part of the setting. These functions take stored configs.

A variant is paired with, and verified against, its *original*: the same experiment with each such key's first value.
"""

import json
from collections.abc import Iterable
from typing import Any

from bench_runner.benchmarks.spec import STEP_SETTINGS
from bench_runner.core import tree
from bench_runner.core.tree import Tree

_TRAINING_BENCHMARKS = ("train", "pipeline")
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
    values = {}
    for key in first_values(plain):
        is_of_another_benchmark = key.startswith("suite.") and not key.startswith(f"suite.{benchmark}.")
        if is_of_another_benchmark or tree.get(plain, key) == tree.get(original, key):
            continue
        if key == "model":
            values[key] = tree.get(plain, "model.label")
        else:
            values[key] = tree.get(plain, key)
    return values


def as_typed(values: dict[str, Any]) -> str:
    """Returns keys and their values as they would be typed on the command line."""
    words = []
    for key, value in values.items():
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        words.append(f"{key}={text}")
    return " ".join(words)
