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
    """What the signature covers: the hashed keys, less nulls, with each file replaced by its pin."""
    keys = keys_of(plain)
    kept = _hashed(plain, "", keys.having(Role.UNHASHED), keys.having(Role.FREE_FORM))
    for key in keys.having(Role.SHAPES_INT8) if plain["precision"].get("quantize") else ():
        if (value := tree.get(plain, key)) is not None:
            tree.put(kept, key, value)
    for key, pin in plain.get("pins", {}).items():
        tree.put(kept, key, pin)
    return kept


def signature(plain: Tree) -> str:
    text = json.dumps(identity(plain), sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _hashed(section: Tree, prefix: str, unhashed: tuple[str, ...], free_form: tuple[str, ...]) -> Tree:
    kept = {}
    for name, value in section.items():
        key = prefix + name
        if value is None or key in unhashed:
            continue
        descend = isinstance(value, dict) and key not in free_form
        kept[name] = _hashed(value, key + ".", unhashed, free_form) if descend else value
    return kept
