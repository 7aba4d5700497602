"""Turns a point of a sweep into a plain config, starting from conf/ or from a stored config."""

from collections.abc import Callable, Iterable

from bench_runner.config.compose import foreign_models, hydra_launcher, hydra_section, interpolation
from bench_runner.config.compose.composer import Composed, Composer
from bench_runner.config.compose.grid import Point
from bench_runner.config.compose.group_choices import GroupChoices
from bench_runner.config.compose.overrides import Change, NotInSuite, apply_change
from bench_runner.config.config import Config
from bench_runner.config.helper_keys import HELPER_KEYS, forget_helpers
from bench_runner.config.keys import builtin_keys
from bench_runner.config.output_dir import STORE_KEYS, store_key_among
from bench_runner.config.planning.derived import forget_derived
from bench_runner.config.planning.helpers import Interpolator, refuse_stored_helpers
from bench_runner.config.planning.request import PRESET_SECTIONS, SweepRequest
from bench_runner.config.registry import REGISTRIES
from bench_runner.config.roles import Role
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree

_FILLED_IN_FROM_FILES = ("pins", "snapshot", "swept", "data_stamp", HELPER_KEYS)
_FILLED_IN_FROM_VARIANTS = ("baseline.first_values", "baseline.sections")
_REQUIRED = [name for name, field in Config.model_fields.items() if field.is_required()]


class PointComposer:
    """Composes the config of each point of one sweep. The configs are not validated yet."""

    def __init__(
        self, composer: Composer, groups: GroupChoices, request: SweepRequest, warn: Callable[[Iterable[str]], None]
    ) -> None:
        self._composer = composer
        self._groups = groups
        self._request = request
        self._warn = warn
        self._interpolator = Interpolator(composer)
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
        return self._interpolator.resolve(plain, composed, point), composed

    def from_stored(self, stored: Tree, point: Point) -> tuple[Tree, Composed]:
        """Returns the point's config over a stored one, and the files that its typed groups were composed of."""
        point = foreign_models.as_hydra_source(point, self._composer.foreign_models)
        choices, changes = self._groups.split(point)
        composed = self._composer.compose(choices)
        refuse_stored_helpers(stored, changes)
        plain = interpolation.escaped(stored)
        reset_keys = (*builtin_keys().having(Role.SHARED), "launcher")
        forget_helpers(plain, [change.key for change in point], reset_keys)
        for key in _FILLED_IN_FROM_VARIANTS:
            tree.remove(plain, key)
        for key in reset_keys:
            plain[key] = tree.copy(composed.config[key])
        _replace_groups(plain, [change.key for change in point if change not in changes], composed)
        forget_derived(plain, stored, tuple(change.key for change in point))
        self._remove_preset_sections(plain)
        self._apply(plain, changes)
        return self._interpolator.resolve(plain, composed, point), composed

    def check_all_applied(self) -> None:
        """Raises for an override of a benchmark that no point of the sweep runs, or a key that none uses."""
        self._interpolator.check_all_used()
        for key, error in self._not_in_suite.items():
            if key not in self._applied_keys:
                raise error

    def _remove_preset_sections(self, plain: Tree) -> None:
        """Removes `sweep` and `hydra`, after moving Hydra's launcher to `launcher` and its folder to `output_dir`."""
        hydra_section.refuse_unused(plain)
        if tree.get(plain, "hydra.sweeper.params") not in (None, self._request.sweeper_params):
            raise UsageError("A file that is swept over cannot have hydra.sweeper.params. Name one at a time.")
        self._warn(hydra_launcher.adopt_section(plain))
        self._warn(hydra_section.warnings_about({"hydra": self._request.hydra}))
        store_key = store_key_among([key for key in STORE_KEYS if tree.has(plain, key)], self._request.is_sweep)
        if store_key:
            plain["output_dir"] = tree.get(plain, store_key)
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
        for name in _REQUIRED:
            if name not in plain:
                raise UsageError(f"{name} is required, so it cannot be removed. Add {name}=... to the command.")
            if name in REGISTRIES and not isinstance(plain[name], dict):
                raise UsageError(
                    f"{name} is a group, so choose it in the file's `defaults`: `- override /{name}: {plain[name]}`."
                )


def _replace_groups(plain: Tree, groups: list[str], composed: Composed) -> None:
    """Replaces the section of each group with what the files of its chosen option hold."""
    for group in groups:
        plain[group] = {}
    tree.merge(plain, composed.from_group(*groups))
    if "model" in groups:
        _label_model(plain, composed)


def _label_model(plain: Tree, composed: Composed) -> None:
    """Gives a model that has no label the name of its file."""
    if isinstance(plain.get("model"), dict) and not plain["model"].get("label"):
        plain["model"]["label"] = composed.choices.get("model")
