"""Finds the store among a command's overrides. It needs no Hydra, so that looking into a store is quick."""

from collections.abc import Iterable
from pathlib import Path

from bench_runner.core.errors import UsageError

DEFAULT_OUTPUT_DIR = "outputs"


def output_dir_of(overrides: Iterable[str]) -> str:
    found = DEFAULT_OUTPUT_DIR
    for key, _, value in (override.partition("=") for override in overrides):
        if key.lstrip("+") == "output_dir":
            is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            found = value[1:-1].replace("\\" + value[0], value[0]) if is_quoted else value
    return found


def with_home(key: str, path: Path | str) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise UsageError(f"{key}={path} starts with a home folder that does not exist. Yours is ~/.") from None
