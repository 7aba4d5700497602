"""Plans a sweep: from overrides to resolved, validated and signed experiments."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from bench_runner.config.chunk import Chunk
from bench_runner.config.compose import foreign_models, grid, hydra_launcher, interpolation
from bench_runner.config.compose.composer import Composed, Composer
from bench_runner.config.compose.grid import Axes, Point, Preset
from bench_runner.config.compose.overrides import Change, NotInSuite, apply_change, check_count, parse_override
from bench_runner.config.experiment import Experiment, Plan
from bench_runner.config.keys import is_free_form, keys_around, keys_of, own_keys
from bench_runner.config.output_dir import with_home
from bench_runner.config.planning.data_checks import (
    UNUSED_DATA,
    check_data,
    check_limits,
    check_ranks,
    settle_data_benchmarks,
)
from bench_runner.config.planning.derived import forget_derived
from bench_runner.config.planning.examples import take_examples_batch
from bench_runner.config.planning.groups import paths_of
from bench_runner.config.planning.model_sources import resolve_source, suggest
from bench_runner.config.planning.pins import FilePinner
from bench_runner.config.planning.sizes import check_sizes, let_typed_sizes_apply, write_out_defaults
from bench_runner.config.planning.swept import SweptKeys
from bench_runner.config.planning.variants import find_first_values, note_original
from bench_runner.config.roles import Role
from bench_runner.config.signature import signature
from bench_runner.config.validation import Validator, validate
from bench_runner.config.variants import first_values, with_first_values
from bench_runner.core import tree
from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.tree import Tree

_OF_VARIANTS = ("baseline.first_values", "baseline.sections")


def plan_sweep(
    overrides: Sequence[str],
    multirun: bool = True,
    config_dirs: Sequence[Path] = (),
    config_name: str | None = None,
) -> Plan:
    return Planner(Composer(config_dirs, config_name), overrides, multirun).plan()


class Planner:
    def __init__(self, composer: Composer, overrides: Sequence[str], multirun: bool) -> None:
        self._composer = composer
        self._pinner = FilePinner(composer.config_dirs)
        self._validate = Validator()
        self._absolute, self._is_folder = cache(_absolute), cache(os.path.isdir)
        self._warnings: dict[str, None] = {}
        self._lines: dict[tuple[str, str, str], str] = {}
        self._unused: dict[str, NotInSuite] = {}
        self._used: set[str] = set()
        self._swept = SweptKeys(composer.is_group)
        self._samples_data = False  # whether an experiment calibrates or verifies on `data`

        axes = [parse_override(hydra_launcher.translate_override(line), composer.options) for line in overrides]
        self._typed: Axes = {axis.key: axis for axis in axes}
        steering = [self._typed.pop(key) for key in list(self._typed) if tree.is_under(key, ("sweep", "hydra"))]
        if any(len(axis.values) > 1 for axis in steering):
            raise UsageError("One command takes one sweep preset, and cannot sweep over its keys.")
        self._preset_point = tuple(axis.changes()[0] for axis in steering)
        self._preset, hydra_multirun = self._read_preset()
        for key, axis in self._typed.items():
            if len(axis.values) > 1 and not (multirun or hydra_multirun):
                raise UsageError(f"{key} has {len(axis.values)} values. To sweep over them, add -m.")

    def plan(self) -> Plan:
        """The sweep over today's conf/."""
        points = grid.expand(self._preset, self._typed)
        return self._finish((0, self._experiment(point, axes)) for point, axes in points)

    def derive(self, stored: Sequence[Tree]) -> Plan:
        """The sweep over stored configs. conf/ gives only the groups that are typed and the sweep-wide keys."""
        points = list(grid.expand(self._preset, self._typed))
        check_count(len(stored) * len(points))
        return self._finish(
            (origin, self._experiment(point, axes, plain))
            for origin, plain in enumerate(stored)
            for point, axes in points
        )

    def relaunch(self, stored: Tree) -> Tree:
        """A stored config with the typed changes to its launcher, which are all that may be typed."""
        for key, axis in self._typed.items():
            if not tree.is_under(key, ("launcher", "output_dir")) or len(axis.values) > 1:
                raise UsageError(f"resume takes one value for each launcher key, not {key}. See `reproduce`.")
        choices, changes = self._split(tuple(axis.changes()[0] for axis in self._typed.values()))
        plain = stored | {"launcher": tree.copy(stored["launcher"])}
        if choices:
            chosen = self._composer.compose(choices).config["launcher"]
            plain["launcher"] = (plain["launcher"] if chosen["kind"] == plain["launcher"]["kind"] else {}) | chosen
        for change in changes:
            if change.key != "output_dir":
                apply_change(plain, change)
        return stored | {"launcher": validate(plain).launcher.model_dump(mode="json")}

    def _read_preset(self) -> tuple[Preset, bool]:
        choices, changes = self._split(self._preset_point)
        composed = self._composer.compose(choices + self._fixed_choices())
        if composed.config.get("sweep") == {}:
            raise UsageError(f"The preset {composed.choices['sweep']} is empty. Give it a `grid` or `combinations`.")
        plain = tree.copy(composed.config)
        for change in changes:
            apply_change(plain, change)
        section, hydra = plain.get("sweep") or {}, plain.get("hydra") or {}
        if not isinstance(section, dict):
            raise UsageError("Choose a preset on the command line, as sweep=NAME.")
        params = tree.get(hydra, "sweeper.params") or {}
        hydra_launcher.refuse_unused(hydra)
        self._swept_by_file = tree.get(composed.config, "hydra.sweeper.params")
        section = {**section, "grid": {**params, **(section.get("grid") or {})}} if params else section
        preset = Preset.parse(section, self._composer.options)
        for entry in preset.exclude:
            for key, axis in entry.items():
                if self._composer.is_group(key):
                    self._split(tuple(axis.changes()))
                elif key not in (valid := keys_around(key).all) and not is_free_form(key):
                    raise UsageError(f"sweep.exclude names the unknown key {key}. {nearest(key, valid)}")
        return preset, hydra.get("mode") == "MULTIRUN"

    def _fixed_choices(self) -> tuple[str, ...]:
        """The options that all points share, such as `+experiment=x`. Their files may hold the sweep."""
        fixed = tuple(axis.changes()[0] for axis in self._typed.values() if len(axis.values) == 1)
        return self._split(foreign_models.as_hydra_source(fixed, self._composer.foreign_models))[0]

    def _split(self, point: Point) -> tuple[tuple[str, ...], list[Change]]:
        """A point's group choices, as Hydra overrides, and its other changes."""
        choices, changes = [], []
        for change in point:
            if self._composer.is_group(change.key) and not isinstance(change.value, dict):
                choices.append(self._choice_line(change))
            else:
                changes.append(change)
        return tuple(choices), changes

    def _choice_line(self, change: Change) -> str:
        cache_key = (change.prefix, change.key, repr(change.value))
        if cache_key not in self._lines:
            if change.prefix == "~" or change.value is None:
                line = f"~{change.key}" if change.key != "sweep" else "sweep=[]"
            else:
                options = change.value if isinstance(change.value, list) else [change.value]
                for option in options:
                    self._composer.check_option(change.key.partition("@")[0], str(option))
                quoted = ",".join(json.dumps(str(option), ensure_ascii=False) for option in options)
                value = f"[{quoted}]" if isinstance(change.value, list) else quoted
                # `+sweep=demo` is how Hydra users add a group; ours are all on the defaults list already.
                listed = change.key in self._composer.compose(()).choices
                line = f"{'' if listed else change.prefix}{change.key}={value}"
            self._lines[cache_key] = line
        return self._lines[cache_key]

    def _experiment(self, point: Point, axes: Axes, stored: Tree | None = None) -> Experiment | None:
        """From today's conf/, or from a stored config. None if the preset excludes it."""
        self._swept.see(point)
        point, axes = foreign_models.in_our_keys(point, axes, self._composer.foreign_models)
        plain, composed = self._derived(stored, point) if stored else self._fresh(point)
        if self._is_excluded(plain, composed):
            return None
        has_batch = bool(stored) or "batch_size" in axes or plain["batch_size"] != 1
        experiment = self._resolve(plain, has_batch)
        if experiment.plain["variants"]:
            first = find_first_values(validate(experiment.plain), axes, first_values(stored) if stored else {})
            point = tuple(replace(one, value=first[one.key]) if one.key in first else one for one in point)
            original, _ = self._derived(with_first_values(stored), point) if stored else self._fresh(point)
            note_original(experiment.plain, self._resolve(original, has_batch).plain, first)
        return experiment

    def _fresh(self, point: Point) -> tuple[Tree, Composed]:
        point = foreign_models.as_hydra_source(point, self._composer.foreign_models)
        choices, changes = self._split(point)
        composed = self._composer.compose(self._split(self._preset_point)[0] + choices)
        plain: Tree = tree.copy(composed.config)
        _label_model(plain, composed)
        self._apply(plain, changes)
        return interpolation.resolve(plain), composed

    def _derived(self, stored: Tree, point: Point) -> tuple[Tree, Composed]:
        point = foreign_models.as_hydra_source(point, self._composer.foreign_models)
        choices, changes = self._split(point)
        composed = self._composer.compose(choices)
        plain: Tree = tree.copy(stored)
        for key in _OF_VARIANTS:
            tree.remove(plain, key)
        groups = [change.key for change in point if change not in changes]
        for key in (*own_keys().having(Role.SHARED), "launcher"):
            plain[key] = tree.copy(composed.config[key])
        for group in groups:
            plain[group] = {}
        for path, content in composed.files:
            if path.partition("/")[0] in groups:
                tree.merge(plain, content)
        if "model" in groups:
            _label_model(plain, composed)
        forget_derived(plain, stored, tuple(change.key for change in point))
        self._apply(plain, changes)
        if "${" not in repr(stored):  # In a stored config that is text, and must not be resolved again.
            plain = interpolation.resolve(plain)
        return plain, composed

    def _apply(self, plain: Tree, changes: list[Change]) -> None:
        hydra = plain.get("hydra") or {}
        hydra_launcher.refuse_unused(hydra)
        if tree.get(hydra, "sweeper.params") not in (None, self._swept_by_file):
            raise UsageError("A file that is swept over cannot have hydra.sweeper.params. Name one at a time.")
        self._warnings.update(dict.fromkeys(hydra_launcher.adopt_section(plain)))
        for key in ("sweep", "hydra"):
            plain.pop(key, None)
        for change in changes:
            if tree.is_under(change.key, ("pins", "snapshot", "swept", "data_stamp")):
                raise UsageError(f"{change.key} is filled in from the files that the config names, and cannot be set.")
            if tree.is_under(change.key, _OF_VARIANTS):
                raise UsageError(f"{change.key} is filled in from `variants`, and cannot be set.")
            try:
                apply_change(plain, change)
                self._used.add(change.key)
            except NotInSuite as error:  # Fine, if another point of the sweep runs that benchmark.
                self._unused[change.key] = error

    def _is_excluded(self, plain: Tree, composed: Composed) -> bool:
        def value_of(key: str) -> Any:
            if key in composed.choices:
                return composed.choices[key]
            if key == "chunk_size":
                return plain.get(key) or tree.get(plain, "model.default_chunk_size")
            return tree.get(plain, key)

        return any(
            all(
                _comparable(key, value_of(key)) in [_comparable(key, value) for value in axis.values]
                for key, axis in entry.items()
            )
            for entry in self._preset.exclude
        )

    def _finish(self, planned: Iterable[tuple[int, Experiment | None]]) -> Plan:
        # Points that resolve to the very same config are measured once.
        unique: dict[tuple[str, str], tuple[int, Experiment]] = {}
        first: dict[str, Tree] = {}  # with each signature
        for origin, experiment in planned:
            if experiment is not None:
                stored = experiment.plain
                alike = first.setdefault(experiment.signature, stored)
                own = "" if alike is stored or (text := _beyond_signature(stored)) == _beyond_signature(alike) else text
                unique.setdefault((experiment.signature, own), (origin, experiment))
        experiments = [experiment for _, experiment in unique.values()]
        if not experiments:
            raise UsageError("The preset's `exclude` leaves no experiment to run.")
        for key, error in self._unused.items():
            if key not in self._used:
                raise error
        for key in (*own_keys().having(Role.SHARED), "launcher.kind", "launcher.wait"):
            if len({tree.get(experiment.plain, key) for experiment in experiments}) > 1:
                raise UsageError(f"{key} holds for the whole sweep, so it takes one value.")
        self._swept.note_in([experiment.plain for experiment in experiments])
        if self._samples_data:
            self._warnings.pop(UNUSED_DATA, None)
        return Plan(
            experiments, (*self._warnings, *self._pinner.warnings), tuple(origin for origin, _ in unique.values())
        )

    def _option(self, group: str, name: str) -> Any:
        try:
            return self._composer.compose((self._choice_line(Change(group, name)),)).config[group]
        except UsageError as error:
            raise UsageError(f"baseline.{error}") from None

    def _resolve(self, plain: Tree, has_batch: bool) -> Experiment:
        typed = self._validate(plain)
        plain["model"] = typed.model.model_dump(mode="json")
        plain["pins"] = dict(typed.pins)
        for key in keys_of(plain).having(Role.LOCATION) if tree.may_hold(plain, "~") else ():
            with_home(key, tree.get(plain, key) or "")
        for key, folder in (("output_dir", typed.output_dir), ("workdir", typed.workdir or ".")):
            plain[key] = self._absolute(folder)
        if not typed.snapshot and not self._is_folder(plain["workdir"]):
            raise UsageError(f"workdir={plain['workdir']} is not a folder. Set workdir=. to use the current one.")
        settle_data_benchmarks(typed, plain)
        let_typed_sizes_apply(plain, self._typed)
        self._warnings.update(dict.fromkeys(resolve_source(plain, self._pinner)))
        if typed.verify.input:
            self._pinner.locate(plain, "verify.input")
        if typed.baseline.resolved is None:
            resolved = {
                group: self._option(group, getattr(typed.baseline, group)) for group in ("precision", "optimize")
            }
            tree.put(plain, "baseline.resolved", resolved)
        config = self._validate(plain)
        for name, options in config.suite.items():
            if defaults := options.defaults_for(config.model):
                suggest(plain["suite"][name], **defaults)
                config = self._validate(plain)
        stored = config.plain()
        write_out_defaults(config, stored)
        self._warnings.update(dict.fromkeys(check_sizes(config, stored)))
        self._pinner.pin(stored)
        if not has_batch:
            take_examples_batch(config, stored)
        self._warnings.update(dict.fromkeys(check_data(config, stored["data"].get("path"))))
        self._samples_data |= any(map(config.sample_set, config.suite))
        check_ranks(config)
        check_limits(config)
        return Experiment(signature(stored), stored)


def _absolute(folder: str) -> str:
    return str(Path(folder).expanduser().absolute())


def _label_model(plain: Tree, composed: Composed) -> None:
    if isinstance(plain.get("model"), dict) and not plain["model"].get("label"):
        plain["model"]["label"] = composed.choices.get("model")


def _beyond_signature(plain: Tree) -> str:
    return repr([paths_of(plain), [tree.get(plain, key) for key in keys_of(plain).having(Role.UNHASHED)]])


def _comparable(key: str, value: Any) -> Any:
    if key.endswith("chunk_size") and value is not None:
        try:
            return Chunk.parse(value)
        except ValueError as error:
            raise UsageError(f"{key}={value} is not valid: {error}.") from None
    return value
