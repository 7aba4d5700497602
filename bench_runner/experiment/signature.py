"""The signature: 12 hex digits over the whole resolved experiment.

Any change to what this module computes changes the meaning of stored signatures.
"""

import hashlib
import json

from bench_runner.experiment import keys, tree
from bench_runner.experiment.tree import Tree


def identity(config: Tree) -> Tree:
    """What the signature covers: the hashed keys, less nulls, with each file replaced by its pin."""
    kept = _hashed(config, "")
    for key, pin in config.get("pins", {}).items():
        tree.put(kept, key, pin)
    return kept


def signature(config: Tree) -> str:
    text = json.dumps(identity(config), sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _hashed(section: Tree, prefix: str) -> Tree:
    kept = {}
    for name, value in section.items():
        key = prefix + name
        if value is None or key in keys.UNHASHED:
            continue
        descend = isinstance(value, dict) and key not in keys.FREE_FORM
        kept[name] = _hashed(value, key + ".") if descend else value
    return kept
