"""The signature: 12 hex digits over the whole resolved experiment.

Any change to what this module computes changes the meaning of stored signatures.
"""

import hashlib
import json

from bench_runner.config.keys import keys_of
from bench_runner.config.roles import Role
from bench_runner.core import tree
from bench_runner.core.tree import Tree


def identity(plain: Tree) -> Tree:
    """Returns what the signature covers: the hashed keys, less nulls, with each file replaced by its pin."""
    keys = keys_of(plain)
    covered = _hashed(plain, "", unhashed=keys.having(Role.UNHASHED), free_form=keys.having(Role.FREE_FORM))
    if plain["precision"].get("quantize"):
        for key in keys.having(Role.SHAPES_INT8):
            value = tree.get(plain, key)
            if value is not None:
                tree.put(covered, key, value)
    for key, pin in plain.get("pins", {}).items():
        tree.put(covered, key, pin)
    return covered


def signature(plain: Tree) -> str:
    """Returns the signature of a resolved config."""
    text = json.dumps(identity(plain), sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _hashed(section: Tree, prefix: str, unhashed: tuple[str, ...], free_form: tuple[str, ...]) -> Tree:
    """Returns a section without its nulls and unhashed keys. A free-form section stays whole, with its nulls."""
    hashed = {}
    for name, value in section.items():
        key = prefix + name
        if value is None or key in unhashed:
            continue
        if isinstance(value, dict) and key not in free_form:
            hashed[name] = _hashed(value, key + ".", unhashed, free_form)
        elif isinstance(value, dict | list):
            hashed[name] = tree.copy(value)  # A pin may replace one of its items.
        else:
            hashed[name] = value
    return hashed
