"""Plans a sweep: from overrides to resolved, validated and signed experiments.

`request` reads the overrides and the preset, `compose.grid` expands them into points, `points` composes each point's
config, and `resolver` makes an experiment of it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench_runner.config.compose import foreign_models, grid
from bench_runner.config.compose.composer import Composed, Composer
from bench_runner.config.compose.grid import Axes, Point
from bench_runner.config.compose.group_choices import GroupChoices
from bench_runner.config.compose.overrides import NoEffect, apply_change, check_count
from bench_runner.config.experiment import Experiment, Plan
from bench_runner.config.keys import builtin_keys, keys_of
from bench_runner.config.planning.data_checks import UNUSED_DATA
from bench_runner.config.planning.groups import paths_of
from bench_runner.config.planning.listed_points import ListedPoint, axes_of
from bench_runner.config.planning.points import PointComposer
from bench_runner.config.planning.request import SweepRequest
from bench_runner.config.planning.resolver import Resolver
from bench_runner.config.planning.swept import SweptKeys
from bench_runner.config.planning.variants import find_first_values, note_original, values_of_first_combination
from bench_runner.config.roles import Role
from bench_runner.config.validation import validate
from bench_runner.config.variants import first_values, with_first_values
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree

# An experiment, after the index of the stored config that it came from.
_Planned = tuple[int, Experiment]


def plan_sweep(
    overrides: Sequence[str],
    multirun: bool = True,
    config_dirs: Sequence[Path] = (),
    config_name: str | None = None,
) -> Plan:
    """Returns the experiments that these overrides ask for. Raises UsageError if any of them is wrong."""
    return Planner(Composer(config_dirs, config_name), overrides, multirun).plan()


class Planner:
    """Applies one command's overrides to conf/ or to stored configs."""

    def __init__(self, composer: Composer, overrides: Sequence[str], multirun: bool) -> None:
        self._composer = composer
        self._warnings: dict[str, None] = {}  # in order, and each once
        self._groups = GroupChoices(composer)
        self._request = SweepRequest(composer, self._groups, overrides, multirun)
        self._points = PointComposer(composer, self._groups, self._request, warn=self._warn)
        self._resolver = Resolver(composer, self._groups, warn=self._warn)
        self._swept = SweptKeys(composer.is_group)
        # The first value of each key that changes together with others, for `variants`.
        of_preset = values_of_first_combination(self._request.preset.combinations)
        self._first_values = {key: value for key, value in of_preset.items() if key not in self._request.typed}

    @property
    def preset_keys(self) -> set[str]:
        """The keys that the preset's grid and combinations give values."""
        preset = self._request.preset
        return {key for axes in (preset.grid, *preset.combinations) for key in axes}

    def plan(self) -> Plan:
        """Returns the sweep over today's conf/."""
        points = grid.expand(self._request.preset, self._request.typed)
        return self._finish((0, experiment) for experiment in self._experiments(points, self._request.typed))

    def plan_listed(self, listed: Sequence[ListedPoint]) -> Plan:
        """Returns the sweep over these points. Each is planned as if its overrides followed the command's."""
        preset = self._request.preset
        own_axes = []
        count = 0
        for axes in axes_of(listed, self._composer.options):
            own_axes.append(axes)
            count += grid.count_points(preset, self._request.typed | axes)
            check_count(count)
        self._first_values |= values_of_first_combination(own_axes)

        planned: list[_Planned] = []
        for point, axes in zip(listed, own_axes, strict=True):
            typed = grid.overlay(self._request.typed, axes)
            with point.named_in_errors():
                planned += [(0, experiment) for experiment in self._experiments(grid.expand(preset, typed), typed)]
        try:
            return self._finish(planned)
        except NoEffect as error:
            for point, axes in zip(listed, own_axes, strict=True):
                if error.key in axes:
                    with point.named_in_errors():
                        raise
            raise

    def derive(self, stored: Sequence[Tree]) -> Plan:
        """Returns the sweep over stored configs. conf/ gives only the groups that are typed and the sweep-wide keys."""
        points = list(grid.expand(self._request.preset, self._request.typed))
        check_count(len(stored) * len(points))
        return self._finish(
            (origin, experiment)
            for origin, plain in enumerate(stored)
            for experiment in self._experiments(points, self._request.typed, stored=plain)
        )

    def relaunch(self, stored: Tree) -> Tree:
        """Returns a stored config with the typed changes to its launcher, which are all that may be typed."""
        typed = self._request.typed
        for key, axis in typed.items():
            if not tree.is_under(key, ("launcher", "output_dir")) or axis.is_swept:
                raise UsageError(f"resume takes one value for each launcher key, not {key}. See `reproduce`.")
        choices, changes = self._groups.split(tuple(axis.first_change() for axis in typed.values()))
        launcher = tree.copy(stored["launcher"])
        if choices:
            chosen = self._composer.compose(choices).config["launcher"]
            if chosen["kind"] != launcher["kind"]:
                launcher = {}
            launcher |= chosen
        plain = stored | {"launcher": launcher}
        for change in changes:
            if change.key != "output_dir":
                apply_change(plain, change)
        return stored | {"launcher": validate(plain).launcher.model_dump(mode="json")}

    def _warn(self, warnings: Iterable[str]) -> None:
        self._warnings.update(dict.fromkeys(warnings))

    def _experiments(
        self, points: Iterable[tuple[Point, Axes]], typed: Axes, stored: Tree | None = None
    ) -> Iterator[Experiment]:
        """Yields the experiment of each point that the preset does not exclude."""
        for point, axes in points:
            self._swept.add(point)
            point, axes = foreign_models.with_keys_under_kwargs(point, axes, self._composer.foreign_models)
            plain, composed = self._compose(point, stored)
            if self._request.excludes(plain, composed):
                continue
            has_batch_size = bool(stored) or "batch_size" in axes or plain["batch_size"] != 1
            experiment = self._resolver.resolve(plain, has_batch_size, typed)
            if experiment.plain["variants"]:
                self._add_original(
                    experiment, point=point, axes=axes, typed=typed, stored=stored, has_batch_size=has_batch_size
                )
            yield experiment

    def _compose(self, point: Point, stored: Tree | None) -> tuple[Tree, Composed]:
        if stored:
            return self._points.from_stored(stored, point)
        return self._points.from_conf(point)

    def _add_original(
        self, variant: Experiment, *, point: Point, axes: Axes, typed: Axes, stored: Tree | None, has_batch_size: bool
    ) -> None:
        """Plans the same point with the first value of each key of `variants`, and notes that in the variant."""
        stored_values = {}
        if stored:
            stored_values = first_values(stored)
            stored = with_first_values(stored)
        values = find_first_values(validate(variant.plain), axes, stored_values | self._first_values)
        plain, _ = self._compose(_with_values(point, values), stored)
        original = self._resolver.resolve(plain, has_batch_size, typed)
        note_original(variant.plain, original.plain, values)

    def _finish(self, planned: Iterable[_Planned]) -> Plan:
        """Checks what can only be checked for the whole sweep, and returns its plan."""
        distinct = _without_duplicates(planned)
        if not distinct:
            raise UsageError("The preset's `exclude` leaves no experiment to run.")
        experiments = [experiment for _, experiment in distinct]
        self._points.check_all_applied()
        _check_sweep_wide_keys(experiments)
        self._swept.note_in([experiment.plain for experiment in experiments])
        if self._resolver.samples_data:
            self._warnings.pop(UNUSED_DATA, None)
        return Plan(
            experiments=experiments,
            warnings=(*self._warnings, *self._resolver.pinner.warnings),
            origins=tuple(origin for origin, _ in distinct),
        )


def _with_values(point: Point, values: dict[str, Any]) -> Point:
    return tuple(replace(change, value=values.get(change.key, change.value)) for change in point)


def _without_duplicates(planned: Iterable[_Planned]) -> list[_Planned]:
    """Keeps the first of the points that resolve to the very same config, so that it is measured once."""
    distinct: dict[tuple[str, str], _Planned] = {}
    first_by_signature: dict[str, Tree] = {}
    for origin, experiment in planned:
        first = first_by_signature.setdefault(experiment.signature, experiment.plain)
        difference = ""
        if first is not experiment.plain:  # Most signatures occur once, and need no closer look.
            unhashed = _beyond_signature(experiment.plain)
            if unhashed != _beyond_signature(first):
                difference = unhashed
        distinct.setdefault((experiment.signature, difference), (origin, experiment))
    return list(distinct.values())


def _beyond_signature(plain: Tree) -> str:
    """Returns what the signature leaves out of a config, as text to compare."""
    unhashed_values = [tree.get(plain, key) for key in keys_of(plain).having(Role.UNHASHED)]
    return repr([paths_of(plain), unhashed_values])


def _check_sweep_wide_keys(experiments: list[Experiment]) -> None:
    for key in (*builtin_keys().having(Role.SHARED), "launcher.kind", "launcher.wait"):
        values = {tree.get(experiment.plain, key) for experiment in experiments}
        if len(values) > 1:
            raise UsageError(f"{key} holds for the whole sweep, so it takes one value.")
