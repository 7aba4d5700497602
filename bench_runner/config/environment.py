"""Keeps `${oc.env:NAME}` as a reference in a config, so that a secret reaches the worker and no stored file."""

import hashlib
import os
import re
from collections.abc import Callable
from typing import Any

from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree

PIN = "env."  # and the variable's name
_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
_SECRET = re.compile(r"TOKEN|SECRET|PASS|KEY|CREDENTIAL|AUTH", re.IGNORECASE)
_NO_TEXT = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?|true|false|null|none|[\[{].*|", re.IGNORECASE | re.DOTALL)


def reference_to(name: str) -> str:
    return f"${{oc.env:{name}}}"


def may_be_secret(name: str, value: str) -> bool:
    """A number, a list or a path that exists says what is measured, and stays in the config."""
    if _NO_TEXT.fullmatch(value):
        return bool(value) and not _is_a_count(name, value) and bool(_SECRET.search(name))
    return not os.path.exists(value)  # noqa: PTH110 (pathlib raises for text that cannot be a path)


def _is_a_count(name: str, value: str) -> bool:
    """Such as MAX_TOKENS=512."""
    return len(value) < 6 or "TOKENS" in name.upper()


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def pin_variables(plain: Tree) -> None:
    """A hash of each one's value enters the signature, unless its name says that it is a credential."""
    pins = plain["pins"]
    for key in [key for key in pins if key.startswith(PIN)]:
        del pins[key]
    for name in sorted(set(_REFERENCE.findall(repr([plain[key] for key in ("model", "data", "suite")])))):
        pins[PIN + name] = (
            "secret" if _SECRET.search(name) else hashlib.sha256(_value_of(name).encode()).hexdigest()[:16]
        )


def with_variables(plain: Tree) -> Tree:
    """For a worker."""
    if not any(key.startswith(PIN) for key in plain["pins"]):
        return plain
    return plain | {
        key: map_text(plain[key], lambda text: _REFERENCE.sub(lambda match: _value_of(match[1]), text))
        for key in ("model", "data", "suite")
    }


def _value_of(name: str) -> str:
    if name not in os.environ:
        raise UsageError(f"The config refers to the environment variable {name}, which is not set.")
    return os.environ[name]
