"""Finds the store among a command's overrides. It needs no Hydra, so that looking into a store is quick."""

from collections.abc import Iterable
from pathlib import Path

from bench_runner.core.errors import UsageError

DEFAULT_OUTPUT_DIR = "outputs"


def output_dir_of(overrides: Iterable[str]) -> str:
    """Returns the last `output_dir` among the overrides, or else the default."""
    output_dir = DEFAULT_OUTPUT_DIR
    for override in overrides:
        key, _, value = override.partition("=")
        if key.lstrip("+") == "output_dir":
            output_dir = _unquoted(value)
    return output_dir


def _unquoted(value: str) -> str:
    for quote in "'\"":
        if len(value) > 1 and value.startswith(quote) and value.endswith(quote):
            return value[1:-1].replace("\\" + quote, quote)
    return value


def with_home(key: str, path: Path | str) -> Path:
    """Returns a path with its `~` expanded. `key` is for the error about a home folder that does not exist."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise UsageError(f"{key}={path} starts with a home folder that does not exist. Yours is ~/.") from None
