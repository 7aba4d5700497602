"""Plans `variants`: finds the first value of each key, and stores what a variant is measured against."""

from collections.abc import Mapping
from typing import Any

from bench_runner.benchmarks.spec import SeparationSpec
from bench_runner.config.compose.overrides import Axis
from bench_runner.config.config import Config
from bench_runner.config.keys import keys_of
from bench_runner.config.roles import Role
from bench_runner.config.setting import SETTING
from bench_runner.core import tree
from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.tree import Tree

_SIZES = ("batch_size", "chunk_size")


def find_first_values(config: Config, axes: Mapping[str, Axis], stored: Mapping[str, Any]) -> dict[str, Any]:
    """`stored` has those of an experiment that is being run again."""
    swept = {key: axis.values[0] for key, axis in axes.items() if len(axis.values) > 1}
    known = {**stored, **swept}
    for key in config.variants or ():
        _check_may_vary(config, key)
        if key not in known:
            hint = nearest(key, list(swept)) if swept else f"Give it several values, as in -m {key}=FIRST,OTHER."
            raise UsageError(f"variants names {key}, which this command does not sweep. {hint}")
    return {key: known[key] for key in config.variants or ()}


def _check_may_vary(config: Config, key: str) -> None:
    top, name = key.partition(".")[0], key.rpartition(".")[2]
    if top in SETTING:
        raise UsageError(f"{key} is a setting already, so variants need not name it. baseline.{top} is its baseline.")
    if top in _SIZES or (top == "suite" and name in _SIZES):
        benchmarks = [options for own, options in config.suite.items() if top != "suite" or own in key.split(".")]
        if not all(isinstance(options, SeparationSpec) for options in benchmarks):
            raise UsageError(
                f"{key} changes the work of a step, so it is a variant only in track and validate. "
                f"To compare sizes, set baseline.{name}."
            )
    elif top not in ("model", "threads") and not (top == "suite" and key.count(".") > 1):
        raise UsageError(f"{key} cannot be a variant. variants takes model, its keys, a benchmark's keys and threads.")


def note_original(plain: Tree, original: Tree, first_values: dict[str, Any]) -> None:
    """Both are resolved, and `original` has the first values."""
    of_the_run = keys_of(plain).having(Role.UNHASHED)
    sections = {
        key: value
        for key, value in original.items()
        if value != plain[key] and (key == "pins" or not tree.is_under(key, of_the_run))
    }
    plain["baseline"] |= {"first_values": first_values, "sections": sections or None}
