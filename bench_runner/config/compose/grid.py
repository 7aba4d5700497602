"""Expands a command's overrides and its sweep preset into points."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from bench_runner.config.compose.overrides import Axis, Change, check_count, check_depth, parse_override, split_prefix
from bench_runner.config.keys import has_role
from bench_runner.config.roles import Role
from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.tree import Tree

Axes = dict[str, Axis]
Point = tuple[Change, ...]
OptionsOf = Callable[[str], list[str]]

PRESET_KEYS = ("grid", "combinations", "exclude")


@dataclass(frozen=True)
class Preset:
    """A file of conf/sweep/: `grid` is crossed with each of `combinations`, less what `exclude` matches."""

    grid: Axes = field(default_factory=dict)
    combinations: tuple[Axes, ...] = ()
    exclude: tuple[Axes, ...] = ()

    @classmethod
    def parse(cls, section: Tree, options_of: OptionsOf) -> "Preset":
        for key in section:
            if key not in PRESET_KEYS:
                raise UsageError(f"A sweep preset has no key {key}. {nearest(str(key), PRESET_KEYS)}")

        def entries(key: str) -> tuple[Axes, ...]:
            listed = section.get(key) or []
            if not isinstance(listed, list) or not all(listed):
                raise UsageError(f"sweep.{key} must be a list of entries, each like `- {{batch_size: 8}}`.")
            return tuple(parse_axes(entry, f"sweep.{key}", options_of) for entry in listed)

        grid = parse_axes(section.get("grid") or {}, "sweep.grid", options_of)
        return cls(grid, entries("combinations"), entries("exclude"))


def parse_axes(entry: Any, where: str, options_of: OptionsOf) -> Axes:
    if not isinstance(entry, dict):
        raise UsageError(f"{where} must map keys to values, like `batch_size: [1, 8]`.")
    axes = {}
    for prefixed_key, value in _dotted(entry, ""):
        prefix, key = split_prefix(prefixed_key)
        check_depth(key)
        if isinstance(value, str):
            axes[key] = parse_override(f"{prefixed_key}={value}", options_of)
        elif value == []:
            raise UsageError(f"{where} gives {key} no values.")
        else:
            axes[key] = Axis(key, tuple(value) if isinstance(value, list) else (value,), prefix)
    return axes


def _dotted(entry: Tree, prefix: str) -> Iterator[tuple[str, Any]]:
    """`timing: {warmup: 1}` means `timing.warmup: 1`."""
    for name, value in entry.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and not has_role(split_prefix(key)[1], Role.FREE_FORM):
            yield from _dotted(value, key + ".")
        else:
            yield key, value


def expand(preset: Preset, typed: Axes) -> Iterator[tuple[Point, Axes]]:
    """Every point with its grid's axes, the last key varying fastest. What was typed replaces the preset's values."""
    grids = [_overlay(preset.grid, combination, typed) for combination in _combinations(preset, typed)]
    check_count(sum(math.prod(len(axis.values) for axis in axes) for axes in grids))
    whole = ({axis.key: axis for axis in axes} for axes in grids)
    of_model = {key: axis for key, axis in typed.items() if key == "model"}  # which has a grid for each value
    return (
        (point, axes | of_model) for axes in whole for point in itertools.product(*map(Axis.changes, axes.values()))
    )


def _combinations(preset: Preset, typed: Axes) -> list[Axes]:
    """A combination that names a model is sized for that model, so a typed `model` selects among them."""
    combinations = list(preset.combinations) or [{}]
    if "model" not in typed:
        return combinations
    selected = []
    for model in typed["model"].values:
        own = [entry for entry in combinations if "model" not in entry or model in entry["model"].values]
        selected += [{**entry, "model": Axis("model", (model,))} for entry in own or combinations]
    return selected


def _overlay(grid: Axes, combination: Axes, typed: Axes) -> list[Axis]:
    axes = {**grid, **combination}
    for key, axis in typed.items():
        if key == "model":
            continue
        inherited = axes[key].prefix if key in axes else ""
        axes[key] = Axis(key, axis.values, axis.prefix or inherited)
    return list(axes.values())
