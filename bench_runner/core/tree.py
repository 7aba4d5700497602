"""Config as plain nested dictionaries, addressed by dotted keys."""

import pickle
from collections.abc import Iterator
from typing import Any

Tree = dict[str, Any]

MISSING = "???"  # OmegaConf's mark for a value that the user must give


def get(tree: Tree, key: str, default: Any = None) -> Any:
    """Returns a key's value. A part of the key that is a number may index a list."""
    node: Any = tree
    for part in key.split("."):
        if isinstance(node, dict) and part in node:
            node = node[part]
        elif isinstance(node, list) and part.isdecimal() and int(part) < len(node):
            node = node[int(part)]
        else:
            return default
    return node


def has(tree: Tree, key: str) -> bool:
    absent = object()
    return get(tree, key, absent) is not absent


def put(tree: Tree, key: str, value: Any) -> None:
    """Sets a key in place, making the sections on the way. A KeyError names a part that is no section."""
    *parents, last = key.split(".")
    node: Any = tree
    for depth, part in enumerate(parents):
        slot = _slot(node, part, parents[:depth])
        if isinstance(node, dict) and node.get(slot) is None:
            node[slot] = {}
        node = node[slot]
    node[_slot(node, last, parents)] = value


def _slot(node: Any, part: str, parents: list[str]) -> Any:
    """Returns a key's part as a dictionary's key or a list's index. `parents` lead to the node."""
    if isinstance(node, dict):
        return part
    if isinstance(node, list) and part.isdecimal() and int(part) < len(node):
        return int(part)
    raise KeyError(".".join(parents))


def remove(tree: Tree, key: str) -> None:
    """Removes a key in place, if it is there."""
    parent, _, last = key.rpartition(".")
    node = get(tree, parent) if parent else tree
    if isinstance(node, dict):
        node.pop(last, None)


def copy(value: Any) -> Any:
    """Returns a deep copy of dictionaries and lists."""
    if isinstance(value, dict):
        return {key: copy(item) for key, item in value.items()}
    if isinstance(value, list):
        return [copy(item) for item in value]
    return value


def spelling(value: Any) -> bytes:
    """Returns a value's key in a cache, which even tells 1 from 1.0. It is quicker than `repr`."""
    return pickle.dumps(value)


def may_hold(tree: Tree, text: str) -> bool:
    """Returns quickly whether a text may be in the tree. False is certain, and True is not."""
    return text.encode() in spelling(tree)


def merge(into: Tree, other: Tree) -> None:
    """Merges as OmegaConf does: sections combine, other values replace, and `???` replaces nothing."""
    for key, value in other.items():
        if isinstance(value, dict) and isinstance(into.get(key), dict):
            merge(into[key], value)
        elif value != MISSING or key not in into:
            into[key] = copy(value)


def leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields every dotted key with its value. A list is one value."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def texts(value: Any, key: str) -> Iterator[tuple[str, str]]:
    """Yields each string within the value of a key, also in lists, with its own dotted key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from texts(item, f"{key}.{name}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from texts(item, f"{key}.{index}")


def is_under(key: str, sections: tuple[str, ...]) -> bool:
    """Returns whether a key is one of these sections, or lies within one."""
    return any(key == section or key.startswith(section + ".") for section in sections)


def overlap(key: str, other: str) -> bool:
    """Returns whether two keys are the same, or one lies within the other."""
    return is_under(key, (other,)) or is_under(other, (key,))
