"""Variants: swept keys that the user declares to be part of the setting. These work on stored configs."""

import json
from collections.abc import Iterable
from typing import Any

from bench_runner.benchmarks.spec import STEP_SETTINGS
from bench_runner.core import tree
from bench_runner.core.tree import Tree

_TRAINING = ("train", "pipeline")


def step_settings(plain: Tree) -> dict[str, Any]:
    """Those that are on. They are variants without being named, whose first value is to be off."""
    return {
        f"suite.{benchmark}.{name}": options[name]
        for benchmark in _TRAINING
        for name in STEP_SETTINGS
        if (options := plain["suite"].get(benchmark)) and options.get(name)
    }


def is_step_setting(key: str) -> bool:
    return key in (f"suite.{benchmark}.{name}" for benchmark in _TRAINING for name in STEP_SETTINGS)


def worth_naming(values: dict[str, Any]) -> dict[str, Any]:
    """Less the step settings that are off."""
    return {key: value for key, value in values.items() if value is not None or not is_step_setting(key)}


def switched_off(plain: Tree, keys: Iterable[str]) -> Tree:
    for key in keys:
        plain = plain | {"suite": tree.copy(plain["suite"])}
        tree.put(plain, key, None)
    return plain


def with_first_values(plain: Tree) -> Tree:
    """The experiment that this one is a variant of, or else itself."""
    baseline = plain.get("baseline") or {}
    if baseline.get("sections"):
        plain = plain | baseline["sections"] | {"baseline": baseline | {"sections": None}}
    return switched_off(plain, step_settings(plain).keys() - (baseline.get("first_values") or {}).keys())


def with_its_original(plain: Tree) -> list[Tree]:
    """All configs whose code and files a measurement of this one uses."""
    original = with_first_values(plain)
    return [plain] if original is plain else [plain, original]


def first_values(plain: Tree) -> dict[str, Any]:
    return dict.fromkeys(step_settings(plain)) | (tree.get(plain, "baseline.first_values") or {})


def variant_values(plain: Tree, benchmark: str) -> dict[str, Any]:
    """Its own values of those keys that set it apart from its first values in this benchmark."""
    original = with_first_values(plain)
    return {
        key: tree.get(plain, "model.label" if key == "model" else key)
        for key in first_values(plain)
        if tree.get(plain, key) != tree.get(original, key)
        and (not key.startswith("suite.") or key.startswith(f"suite.{benchmark}."))
    }


def typed(values: dict[str, Any]) -> str:
    return " ".join(
        f"{key}={x if isinstance(x, str) else json.dumps(x, separators=(',', ':'))}" for key, x in values.items()
    )
