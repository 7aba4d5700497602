"""Keeps `${oc.env:NAME}` as a reference in a config, so that a secret reaches the worker and no stored file."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree

_PIN_PREFIX = "env."  # A variable's key in `pins` is this and its name.
_SECTIONS = ("model", "data", "suite")  # those whose references a worker resolves
_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASS|KEY|CREDENTIAL|AUTH", re.IGNORECASE)
# A number, a flag, a null, a list, a dict, or nothing.
_LITERAL = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?|true|false|null|none|[\[{].*|", re.IGNORECASE | re.DOTALL)


def reference_to(name: str) -> str:
    """Returns the interpolation that reads an environment variable."""
    return f"${{oc.env:{name}}}"


def may_be_secret(name: str, value: str) -> bool:
    """Returns whether a variable's value must stay out of stored files.

    A number, a list or a path that exists says what is measured, and stays in the config.
    """
    if _LITERAL.fullmatch(value):
        return bool(value) and not _is_a_count(name, value) and bool(_SECRET_NAME.search(name))
    return not os.path.exists(value)  # noqa: PTH110 (pathlib raises for text that cannot be a path)


def _is_a_count(name: str, value: str) -> bool:
    """Returns whether a variable only sounds like a secret, as MAX_TOKENS=512 does."""
    return len(value) < 6 or "TOKENS" in name.upper()


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """Returns a copy of a config's value with `change` applied to each string in it."""
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_text(item, change) for item in value]
    if isinstance(value, str):
        return change(value)
    return value


def pin_variables(plain: Tree) -> None:
    """Pins each variable that a config refers to by a hash of its value, unless its name says it is a credential."""
    pins = plain["pins"]
    for key in list(pins):
        if pins_a_variable(key):
            del pins[key]
    pins.update(pins_of_variables(variables_of(plain)))


def pins_a_variable(key: str) -> bool:
    return key.startswith(_PIN_PREFIX)


def variables_of(plain: Tree) -> list[str]:
    """Returns the names of the environment variables that a config refers to."""
    return sorted(set(_REFERENCE.findall(repr([plain[section] for section in _SECTIONS]))))


def pins_of_variables(names: Iterable[str]) -> dict[str, str]:
    pins = {}
    for name in names:
        if _SECRET_NAME.search(name):
            pins[_PIN_PREFIX + name] = "secret"
        else:
            pins[_PIN_PREFIX + name] = hashlib.sha256(_value_of(name).encode()).hexdigest()[:16]
    return pins


def with_variables(plain: Tree) -> Tree:
    """Returns the config that a worker runs, with each reference replaced by its variable's value."""
    if not any(map(pins_a_variable, plain["pins"])):
        return plain
    return plain | {section: map_text(plain[section], _fill_in) for section in _SECTIONS}


def _fill_in(text: str) -> str:
    return _REFERENCE.sub(lambda match: _value_of(match[1]), text)


def _value_of(name: str) -> str:
    if name not in os.environ:
        raise UsageError(f"The config refers to the environment variable {name}, which is not set.")
    return os.environ[name]
