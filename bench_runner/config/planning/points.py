"""Turns a point of a sweep into a plain config, starting from conf/ or from a stored config."""

from collections.abc import Callable, Iterable

from bench_runner.config.compose import foreign_models, hydra_launcher, interpolation
from bench_runner.config.compose.composer import Composed, Composer
from bench_runner.config.compose.grid import Point
from bench_runner.config.compose.group_choices import GroupChoices
from bench_runner.config.compose.overrides import Change, NotInSuite, apply_change
from bench_runner.config.keys import builtin_keys
from bench_runner.config.planning.derived import forget_derived
from bench_runner.config.planning.request import PRESET_SECTIONS, SweepRequest
from bench_runner.config.roles import Role
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree

_FILLED_IN_FROM_FILES = ("pins", "snapshot", "swept", "data_stamp")
_FILLED_IN_FROM_VARIANTS = ("baseline.first_values", "baseline.sections")


class PointComposer:
    """Composes the config of each point of one sweep. The configs are not validated yet."""

    def __init__(
        self, composer: Composer, groups: GroupChoices, request: SweepRequest, warn: Callable[[Iterable[str]], None]
    ) -> None:
        self._composer = composer
        self._groups = groups
        self._request = request
        self._warn = warn
        self._applied_keys: set[str] = set()
        self._not_in_suite: dict[str, NotInSuite] = {}

    def from_conf(self, point: Point) -> tuple[Tree, Composed]:
        """Returns the point's config over today's conf/, and the files that it was composed of."""
        point = foreign_models.as_hydra_source(point, self._composer.foreign_models)
        choices, changes = self._groups.split(point)
        composed = self._composer.compose(self._request.preset_choices + choices)
        plain: Tree = tree.copy(composed.config)
        _label_model(plain, composed)
        self._remove_preset_sections(plain)
        self._apply(plain, changes)
        return interpolation.resolve(plain), composed

    def from_stored(self, stored: Tree, point: Point) -> tuple[Tree, Composed]:
        """Returns the point's config over a stored one, and the files that its typed groups were composed of."""
        point = foreign_models.as_hydra_source(point, self._composer.foreign_models)
        choices, changes = self._groups.split(point)
        composed = self._composer.compose(choices)
        plain: Tree = tree.copy(stored)
        for key in _FILLED_IN_FROM_VARIANTS:
            tree.remove(plain, key)
        for key in (*builtin_keys().having(Role.SHARED), "launcher"):
            plain[key] = tree.copy(composed.config[key])
        _replace_groups(plain, [change.key for change in point if change not in changes], composed)
        forget_derived(plain, stored, tuple(change.key for change in point))
        self._remove_preset_sections(plain)
        self._apply(plain, changes)
        if "${" not in repr(stored):  # In a stored config that is text, and must not be resolved again.
            plain = interpolation.resolve(plain)
        return plain, composed

    def check_all_applied(self) -> None:
        """Raises for an override of a benchmark that no point of the sweep runs."""
        for key, error in self._not_in_suite.items():
            if key not in self._applied_keys:
                raise error

    def _remove_preset_sections(self, plain: Tree) -> None:
        """Removes `sweep` and `hydra`, after moving `hydra.launcher` to `launcher`."""
        hydra = plain.get("hydra") or {}
        hydra_launcher.refuse_unused(hydra)
        if tree.get(hydra, "sweeper.params") not in (None, self._request.sweeper_params):
            raise UsageError("A file that is swept over cannot have hydra.sweeper.params. Name one at a time.")
        self._warn(hydra_launcher.adopt_section(plain))
        for key in PRESET_SECTIONS:
            plain.pop(key, None)

    def _apply(self, plain: Tree, changes: list[Change]) -> None:
        for change in changes:
            if tree.is_under(change.key, _FILLED_IN_FROM_FILES):
                raise UsageError(f"{change.key} is filled in from the files that the config names, and cannot be set.")
            if tree.is_under(change.key, _FILLED_IN_FROM_VARIANTS):
                raise UsageError(f"{change.key} is filled in from `variants`, and cannot be set.")
            try:
                apply_change(plain, change)
                self._applied_keys.add(change.key)
            except NotInSuite as error:  # Fine, if another point of the sweep runs that benchmark.
                self._not_in_suite[change.key] = error


def _replace_groups(plain: Tree, groups: list[str], composed: Composed) -> None:
    """Replaces the section of each group with what the files of its chosen option hold."""
    for group in groups:
        plain[group] = {}
    for path, content in composed.files:
        if path.partition("/")[0] in groups:
            tree.merge(plain, content)
    if "model" in groups:
        _label_model(plain, composed)


def _label_model(plain: Tree, composed: Composed) -> None:
    """Gives a model that has no label the name of its file."""
    if isinstance(plain.get("model"), dict) and not plain["model"].get("label"):
        plain["model"]["label"] = composed.choices.get("model")
