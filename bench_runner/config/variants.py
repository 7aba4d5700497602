"""Variants: swept keys that the user declares to be part of the setting. These work on stored configs."""

import json
from typing import Any

from bench_runner import tree
from bench_runner.tree import Tree


def with_first_values(plain: Tree) -> Tree:
    """The experiment that this one is a variant of, or else itself."""
    baseline = plain.get("baseline") or {}
    if not baseline.get("sections"):
        return plain
    return plain | baseline["sections"] | {"baseline": baseline | {"sections": None}}


def with_its_original(plain: Tree) -> list[Tree]:
    """All configs whose code and files a measurement of this one uses."""
    original = with_first_values(plain)
    return [plain] if original is plain else [plain, original]


def first_values(plain: Tree) -> dict[str, Any]:
    return tree.get(plain, "baseline.first_values") or {}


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
