"""Finds the store among a command's overrides. It needs no Hydra, so that looking into a store is quick."""

from collections.abc import Collection, Iterable
from datetime import datetime
from pathlib import Path

from bench_runner.config.compose.now import fill_in_now
from bench_runner.core.errors import UsageError

DEFAULT_OUTPUT_DIR = "outputs"
STORE_KEYS = ("hydra.run.dir", "hydra.sweep.dir")  # Hydra's names for `output_dir`


def output_dir_of(overrides: Iterable[str], is_sweep: bool = True) -> str:
    """Returns the store that the overrides name, or else the default."""
    output_dir = DEFAULT_OUTPUT_DIR
    for override in with_output_dir(overrides, is_sweep):
        if _key_of(override) == "output_dir":
            output_dir = _value_of(override)
    return fill_in_now(output_dir, datetime.now())


def store_key_among(keys: Collection[str], is_sweep: bool) -> str | None:
    """Returns the one of `STORE_KEYS` that names the store: the only one among `keys`, or else as in Hydra."""
    in_order = reversed(STORE_KEYS) if is_sweep else STORE_KEYS
    return next((key for key in in_order if key in keys), None)


def with_output_dir(overrides: Iterable[str], is_sweep: bool) -> list[str]:
    """Returns the overrides with `output_dir` in place of Hydra's names for it."""
    overrides = list(overrides)
    last_by_key = {_key_of(override): override for override in overrides}
    store_key = store_key_among(last_by_key, is_sweep)
    if store_key is None:
        return overrides
    override = last_by_key[store_key]
    if _value_of(last_by_key.get("output_dir", override)) != _value_of(override):
        raise UsageError(f"{store_key} and output_dir both name the store. Give one of them.")
    others = [other for other in overrides if not names_store_as_hydra(other)]
    return [*others, f"output_dir={override.partition('=')[2]}"]


def names_store_as_hydra(override: str) -> bool:
    return _key_of(override) in STORE_KEYS


def _key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def _value_of(override: str) -> str:
    return _unquoted(override.partition("=")[2])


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
