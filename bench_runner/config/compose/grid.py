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

Axes = dict[str, Axis]  # by key
Point = tuple[Change, ...]  # one value of each axis
OptionsOf = Callable[[str], list[str]]  # lists a group's options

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

        return cls(
            grid=parse_axes(section.get("grid") or {}, "sweep.grid", options_of),
            combinations=entries("combinations"),
            exclude=entries("exclude"),
        )


def parse_axes(entry: Any, where: str, options_of: OptionsOf) -> Axes:
    """Returns the axes of a preset's grid, or of one of its entries. `where` names that in an error."""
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
        elif isinstance(value, list):
            axes[key] = Axis(key, tuple(value), prefix)
        else:
            axes[key] = Axis(key, (value,), prefix)
    return axes


def _dotted(entry: Tree, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yields an entry's keys and values, with `timing: {warmup: 1}` as `timing.warmup: 1`."""
    for name, value in entry.items():
        key = f"{prefix}{name}"
        _, bare_key = split_prefix(key)
        if isinstance(value, dict) and not has_role(bare_key, Role.FREE_FORM):
            yield from _dotted(value, key + ".")
        else:
            yield key, value


def expand(preset: Preset, typed: Axes) -> Iterator[tuple[Point, Axes]]:
    """Returns every point with its grid's axes, the last key varying fastest. Typed values replace the preset's.

    The number of points is checked at once, before any is made.
    """
    check_count(count_points(preset, typed))
    return _points(_grids(preset, typed), typed)


def count_points(preset: Preset, typed: Axes) -> int:
    return sum(math.prod(len(axis.values) for axis in axes.values()) for axes in _grids(preset, typed))


def _grids(preset: Preset, typed: Axes) -> list[Axes]:
    others = {key: axis for key, axis in typed.items() if key != "model"}  # `_combinations` sets the model.
    return [overlay(preset.grid | combination, others) for combination in _combinations(preset, typed)]


def _points(grids: list[Axes], typed: Axes) -> Iterator[tuple[Point, Axes]]:
    for axes in grids:
        whole_axes = dict(axes)
        if "model" in typed:  # Each of its values has a grid of its own, but they are one axis of the sweep.
            whole_axes["model"] = typed["model"]
        for point in itertools.product(*(axis.changes() for axis in axes.values())):
            yield point, whole_axes


def _combinations(preset: Preset, typed: Axes) -> list[Axes]:
    """Returns the preset's combinations, for each typed model if there are any.

    A combination that names a model is sized for that model, so a typed `model` selects among them.
    """
    combinations = list(preset.combinations) or [{}]
    if "model" not in typed:
        return combinations
    selected = []
    for model in typed["model"].values:
        suitable = [entry for entry in combinations if "model" not in entry or model in entry["model"].values]
        for entry in suitable or combinations:
            selected.append({**entry, "model": Axis("model", (model,))})
    return selected


def overlay(earlier: Axes, typed: Axes) -> Axes:
    """Returns the earlier axes with the typed ones over them. A typed key needs no `+` if an earlier axis has one."""
    axes = dict(earlier)
    for key, axis in typed.items():
        prefix = axis.prefix
        if not prefix and key in axes:
            prefix = axes[key].prefix
        axes[key] = Axis(key, axis.values, prefix)
    return {axis.key: axis for axis in axes.values()}
