"""Resolves a point's interpolations, and tells its helper keys from misspelled ones.

A key that is none of bench-runner's is a helper if an interpolation takes its value. Any other would have no effect.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from bench_runner.config.compose import hydra_section, interpolation
from bench_runner.config.compose.composer import Composed, Composer
from bench_runner.config.compose.now import fill_in_now, uses_now
from bench_runner.config.compose.overrides import Change, NoEffect
from bench_runner.config.environment import map_text
from bench_runner.config.helper_keys import HELPER_KEYS, helpers_of
from bench_runner.config.keys import is_users_key, keys_of
from bench_runner.config.roles import Role
from bench_runner.config.validation import unknown_key
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree
from bench_runner.core.yaml_file import read_yaml_text

_CONFIG_FILES = ("*.yaml", "*/*.yaml", "*/*/*.yaml")


class Interpolator:
    """Resolves the configs of one sweep. A helper key need be used by only one of them."""

    def __init__(self, composer: Composer) -> None:
        self._composer = composer
        self._used_keys: set[str] = set()
        self._unused_typed: dict[str, str] = {}  # the message for each key that a point has and does not use
        self._unused_in_files: dict[str, str] = {}  # likewise, by top-level name

    def resolve(self, plain: Tree, composed: Composed, point: Sequence[Change]) -> Tree:
        """Returns the config with its interpolations resolved, and its helper keys moved under `helper_keys`."""
        own = {name: section for name, section in plain.items() if is_users_key(name)}
        if not own and not tree.may_hold(plain, "${"):
            return plain
        sources = interpolation.sources_by_key(plain)
        _refuse_time_in_signature(plain, sources)
        users = _users_by_helper(sources)
        self._note_use(plain, own, users, point)

        # As in Hydra, a value that nothing reads need not resolve.
        for key, _ in list(tree.leaves(own)):
            if key not in users:
                tree.remove(plain, key)
        plain = map_text(plain, lambda text: fill_in_now(text, self._composer.started_at))
        readable = hydra_section.readable_section(self._composer.config_name, composed.choices)
        resolved = interpolation.resolve(plain, hydra=readable)

        helpers = {key: {"value": tree.get(resolved, key), "used_by": used_by} for key, used_by in users.items()}
        helpers |= self._chosen_options(point, users)
        config = {name: section for name, section in resolved.items() if name not in own}
        config[HELPER_KEYS] = (helpers_of(config) | helpers) or None
        return config

    def check_all_used(self) -> None:
        """Raises for a key of the user's own that no point of the sweep uses."""
        for key, message in self._unused_typed.items():
            if not any(tree.overlap(key, used) for used in self._used_keys):
                raise NoEffect(key, message)
        used_names = {key.partition(".")[0] for key in self._used_keys}
        unused = {name: message for name, message in self._unused_in_files.items() if name not in used_names}
        if not unused:
            return
        names_in_files = _names_referred_to(self._composer.config_dirs)  # It may be meant for another option.
        for name, message in unused.items():
            if name not in names_in_files:
                raise UsageError(message)

    def _note_use(self, plain: Tree, own: Tree, users: dict[str, list[str]], point: Sequence[Change]) -> None:
        self._used_keys.update(users)
        for change in point:
            key = change.key
            if key in self._unused_typed or not is_users_key(key) or not tree.has(own, key):
                continue
            if not any(tree.overlap(key, used) for used in users):
                self._unused_typed[key] = _unused(key, tree.get(own, key), plain)
        used_names = {key.partition(".")[0] for key in users}
        for name in own.keys() - used_names - self._unused_in_files.keys():
            self._unused_in_files[name] = _unused(str(name), own[name], plain)

    def _chosen_options(self, point: Sequence[Change], users: dict[str, list[str]]) -> dict[str, Tree]:
        """Returns each group of helper keys that the point chooses from as a helper, whose value is the option."""
        helpers = {}
        for change in point:
            used_by = {user for key in users if key.startswith(f"{change.key}.") for user in users[key]}
            if used_by and self._composer.is_group(change.key) and not isinstance(change.value, dict):
                helpers[change.key] = {"value": change.value, "used_by": sorted(used_by)}
        return helpers


def refuse_stored_helpers(stored: Tree, changes: Sequence[Change]) -> None:
    """Raises for an override of a stored config's helper key that no other override uses.

    The stored config is resolved, so the keys that took the helper's value would not follow.
    """
    typed = {change.key: change.value for change in changes}
    referred_to = [target for key, value in typed.items() for target in interpolation.references_in(key, value)]
    for key, helper in helpers_of(stored).items():
        if key in typed and not any(tree.overlap(key, target) for target in referred_to):
            users = " and ".join(helper["used_by"])
            raise UsageError(
                f"{key} is a helper key, and a stored experiment keeps only the value that it gave {users}. "
                f"Set that, or beside {key}=... repeat the override with '${{{key}}}'."
            )


def _users_by_helper(sources: dict[str, set[str]]) -> dict[str, list[str]]:
    """Returns each helper key that is used, with the keys of bench-runner's that take their value from it."""
    users: dict[str, list[str]] = {}
    for key, its_sources in sources.items():
        if not is_users_key(key):
            for source in sorted(filter(is_users_key, its_sources)):
                users.setdefault(source, []).append(key)
    return users


def _refuse_time_in_signature(plain: Tree, sources: dict[str, set[str]]) -> None:
    timed = {key for key in sources if uses_now(str(tree.get(plain, key)))}
    if not timed:
        return
    keys = keys_of(plain)
    outside_signature = (*keys.having(Role.UNHASHED), *keys.having(Role.PIN))
    for key, its_sources in sources.items():
        is_hashed = not is_users_key(key) and not tree.is_under(key, outside_signature)
        if key in keys.having(Role.SHAPES_INT8) and tree.get(plain, "precision.quantize"):
            is_hashed = key not in keys.having(Role.PATH)
        if is_hashed and timed & {key, *its_sources}:
            raise UsageError(
                f"{key} is part of the signature, so it cannot take its value from ${{now:...}}: no two runs would be "
                "the same experiment. Give it a fixed value. name, output_dir and model.label may hold the time."
            )


def _unused(key: str, value: Any, plain: Tree) -> str:
    message = unknown_key(key, value, plain)
    if key == "experiment":
        return message
    return f"{message} If {key} is a helper key, it has no effect: no key takes its value, as '${{{key}}}' would."


def _names_referred_to(config_dirs: Iterable[Path]) -> set[str]:
    """Returns the top-level names that the interpolations in the user's files refer to."""
    names = set()
    for folder in config_dirs:
        for path in (path for pattern in _CONFIG_FILES for path in folder.glob(pattern)):
            try:
                text = read_yaml_text(path)
            except (UsageError, OSError):  # It is no file of this sweep.
                continue
            names |= {target.partition(".")[0] for target in interpolation.references_in("", text)}
    return names
