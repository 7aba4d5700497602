"""Helper keys in a stored config: keys of the user's own, such as `width` in `model.width=${width}`.

A config holds each under `helper_keys`, with its value and the keys that it gave theirs. No signature covers them.
"""

from collections.abc import Iterable
from typing import Any

from bench_runner.core import tree
from bench_runner.core.tree import Tree

HELPER_KEYS = "helper_keys"


def helpers_of(plain: Tree) -> dict[str, Tree]:
    """Returns the `value` and the `used_by` of each of a config's helper keys."""
    return plain.get(HELPER_KEYS) or {}


def helper_values(plain: Tree) -> dict[str, Any]:
    return {key: helper["value"] for key, helper in helpers_of(plain).items()}


def swept_helper_values(plain: Tree) -> dict[str, Any]:
    """Returns the values of the helper keys that the config's sweep varied."""
    swept = plain.get("swept") or ()
    return {key: value for key, value in helper_values(plain).items() if key in swept}


def forget_helpers(plain: Tree, changed_keys: Iterable[str], reset_keys: tuple[str, ...] = ()) -> None:
    """Removes the helper keys that no longer describe a config, because a key that they gave its value has changed.

    `reset_keys`, such as the launcher, are no part of what is measured. A helper that has other users outlives them.
    """
    changed_keys = list(changed_keys)
    kept = {}
    for key, helper in helpers_of(plain).items():
        users = [user for user in helper["used_by"] if not tree.is_under(user, reset_keys)]
        if users and not any(tree.overlap(user, changed) for user in users for changed in changed_keys):
            kept[key] = helper | {"used_by": users}
    if helpers_of(plain):
        plain[HELPER_KEYS] = kept or None
