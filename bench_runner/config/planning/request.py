"""Reads what a command asks to sweep: its typed overrides, and its preset."""

import re
from collections.abc import Sequence
from typing import Any

from bench_runner.config.chunk import Chunk
from bench_runner.config.compose import foreign_models, hydra_launcher, hydra_section
from bench_runner.config.compose.composer import Composed, Composer
from bench_runner.config.compose.grid import Axes, Preset
from bench_runner.config.compose.group_choices import GroupChoices
from bench_runner.config.compose.overrides import Axis, apply_change, parse_override, split_prefix
from bench_runner.config.helper_keys import helper_values
from bench_runner.config.keys import is_free_form, is_users_key, keys_around
from bench_runner.config.output_dir import names_store_as_hydra, with_output_dir
from bench_runner.core import tree
from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.tree import Tree

PRESET_SECTIONS = ("sweep", "hydra")  # These say what to sweep, and are no part of an experiment.


class SweepRequest:
    """One command's overrides, parsed and checked, with the preset that they or the config files name."""

    typed: Axes  # the overrides of experiments' keys
    preset: Preset
    preset_choices: tuple[str, ...]  # such as `sweep=demo`
    sweeper_params: Any  # `hydra.sweeper.params`, as the files that all points share have it
    hydra: Tree  # that section, with the overrides of its keys
    shared_options: dict[str, str | None]  # of each group, as far as no axis chooses another
    is_sweep: bool  # whether Hydra would call it a multirun

    def __init__(self, composer: Composer, groups: GroupChoices, overrides: Sequence[str], multirun: bool) -> None:
        self._composer = composer
        self._groups = groups

        axes: Axes = {}
        for line in overrides:
            if names_store_as_hydra(line):  # Which of those counts depends on the mode.
                continue
            axis = parse_override(hydra_launcher.translate_override(line), composer.options)
            if axis.key.startswith("hydra/"):
                raise hydra_section.no_effect(axis.key)
            axes[axis.key] = axis
        self.typed = {key: axis for key, axis in axes.items() if not tree.is_under(key, PRESET_SECTIONS)}
        preset_axes = [axis for key, axis in axes.items() if key not in self.typed]
        if any(axis.is_swept for axis in preset_axes):
            raise UsageError("One command takes one sweep preset, and cannot sweep over its keys.")

        self.preset_choices, preset_changes = groups.split(tuple(axis.first_change() for axis in preset_axes))
        composed = composer.compose(self.preset_choices + self._shared_choices(), skip_missing=True)
        if composed.config.get("sweep") == {}:
            raise UsageError(f"The preset {composed.choices['sweep']} is empty. Give it a `grid` or `combinations`.")
        self.shared_options = composed.choices
        self.sweeper_params = tree.get(composed.config, "hydra.sweeper.params")
        plain = tree.copy(composed.config)
        for change in preset_changes:
            apply_change(plain, change)
        self.preset = self._read_preset(plain)

        self.hydra = plain.get("hydra") or {}

        may_sweep = multirun or self.hydra.get("mode") == "MULTIRUN"
        self.is_sweep = may_sweep or self.preset != Preset()
        if any(map(names_store_as_hydra, overrides)):
            self.typed["output_dir"] = parse_override(with_output_dir(overrides, self.is_sweep)[-1], composer.options)
        for key, axis in self.typed.items():
            if axis.is_swept and not may_sweep:
                raise UsageError(f"{key} has {len(axis.values)} values. To sweep over them, add -m.")

    def excludes(self, plain: Tree, composed: Composed) -> bool:
        """Returns whether a point's config matches an entry of the preset's `exclude` in all of that entry's keys."""
        return any(all(_matches(axis, plain, composed) for axis in entry.values()) for entry in self.preset.exclude)

    def _shared_choices(self) -> tuple[str, ...]:
        """Returns the options that all points share, such as `+experiment=x`. Their files may hold the sweep."""
        shared = tuple(axis.first_change() for axis in self.typed.values() if not axis.is_swept)
        choices, _ = self._groups.split(foreign_models.as_hydra_source(shared, self._composer.foreign_models))
        return choices

    def _read_preset(self, plain: Tree) -> Preset:
        """Returns the config's `sweep` section as a preset, whose grid also has Hydra's `hydra.sweeper.params`."""
        section = plain.get("sweep") or {}
        if not isinstance(section, dict):
            raise UsageError("Choose a preset on the command line, as sweep=NAME.")
        hydra_section.refuse_unused(plain)
        params = tree.get(plain, "hydra.sweeper.params")
        if params:
            if not isinstance(params, dict):
                raise UsageError("hydra.sweeper.params must map keys to values, like `batch_size: 1,8`.")
            overridden = {*self.typed, *(split_prefix(str(key))[1] for key in params)}
            params = {key: _as_override_text(value, plain, overridden) for key, value in params.items()}
            grid = section.get("grid") or {}
            section = {**section, "grid": {**params, **grid}}
        preset = Preset.parse(section, self._composer.options)
        helper_keys = {
            key for axes in (self.typed, preset.grid, *preset.combinations) for key in axes if is_users_key(key)
        }
        for entry in preset.exclude:
            for axis in entry.values():
                if axis.key not in helper_keys or self._composer.is_group(axis.key):
                    self._check_exclusion(axis)
        return preset

    def _check_exclusion(self, axis: Axis) -> None:
        """Raises for a misspelled key or option, which would silently exclude nothing."""
        if self._composer.is_group(axis.key):
            self._groups.split(tuple(axis.changes()))
            return
        known_keys = keys_around(axis.key).all
        if axis.key not in known_keys and not is_free_form(axis.key):
            raise UsageError(f"sweep.exclude names the unknown key {axis.key}. {nearest(axis.key, known_keys)}")


def _as_override_text(value: Any, plain: Tree, overridden: set[str]) -> Any:
    """Returns a value of `hydra.sweeper.params` with the list of values that it refers to, as `${sizes}` may."""
    reference = re.fullmatch(r"\$\{([\w.]+)\}", str(value))
    if reference and not any(tree.overlap(reference[1], key) for key in overridden):
        referred_to = tree.get(plain, reference[1])
        if isinstance(referred_to, str) and "," in referred_to:
            return referred_to
    return value


def _matches(axis: Axis, plain: Tree, composed: Composed) -> bool:
    """Returns whether a point's config has one of the axis's values."""
    key = axis.key
    if key in composed.choices:
        value = composed.choices[key]
    elif key == "chunk_size":
        value = plain.get(key) or tree.get(plain, "model.default_chunk_size")
    else:
        value = tree.get(plain, key, helper_values(plain).get(key))
    return _comparable(key, value) in [_comparable(key, excluded) for excluded in axis.values]


def _comparable(key: str, value: Any) -> Any:
    """Returns a value in a form that is equal for all its spellings, such as 1s and 1000ms."""
    if not key.endswith("chunk_size") or value is None:
        return value
    try:
        return Chunk.parse(value)
    except ValueError as error:
        raise UsageError(f"{key}={value} is not valid: {error}.") from None
