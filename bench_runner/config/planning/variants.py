"""Plans `variants`: finds the first value of each key, and stores what a variant is measured against."""

from collections.abc import Mapping, Sequence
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
_FACTS_OF_FILES = ("pins", "data_stamp")  # unhashed, but an original has its own


def find_first_values(config: Config, axes: Mapping[str, Axis], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the first value of each key of `variants`.

    `stored` has those that no axis gives: of an experiment that is run again, or of a preset's first combination.
    """
    swept = {key: axis.values[0] for key, axis in axes.items() if axis.is_swept}
    known = {**stored, **swept}
    first_values = {}
    for key in config.variants or ():
        _check_may_vary(config, key)
        if key not in known:
            hint = nearest(key, swept) or f"Give it several values, as in -m {key}=FIRST,OTHER."
            raise UsageError(f"variants names {key}, which this command does not sweep. {hint}")
        first_values[key] = known[key]
    return first_values


def values_of_first_combination(combinations: Sequence[Mapping[str, Axis]]) -> dict[str, Any]:
    """Returns the first value of each key that all of a preset's combinations set, if it has several.

    That is how two keys change together, such as a format and its path.
    """
    if len(combinations) < 2:
        return {}
    first, *others = combinations
    return {key: axis.values[0] for key, axis in first.items() if all(key in other for other in others)}


def _check_may_vary(config: Config, key: str) -> None:
    """Raises for a key whose values cannot be two ways to the same result."""
    parts = key.split(".")
    top = parts[0]
    name = parts[-1]
    if top in SETTING:
        raise UsageError(f"{key} is a setting already, so variants need not name it. baseline.{top} is its baseline.")
    if top in _SIZES or (top == "suite" and name in _SIZES):
        affected = [options for benchmark, options in config.suite.items() if top != "suite" or benchmark in parts]
        if not all(isinstance(options, SeparationSpec) for options in affected):
            raise UsageError(
                f"{key} changes the work of a step, so it is a variant only in track and validate. "
                f"To compare sizes, set baseline.{name}."
            )
        return
    if top == "data":
        _check_times_data(config, key)
        return
    is_benchmark_option = top == "suite" and len(parts) > 2
    if top not in ("model", "threads") and not is_benchmark_option:
        raise UsageError(
            f"{key} cannot be a variant. variants takes model, data, their keys, a benchmark's keys and threads."
        )


def _check_times_data(config: Config, key: str) -> None:
    if any(options.replays_calls for options in config.suite.values()):
        raise UsageError(
            f"{key} cannot be a variant in replay, whose calls are its work. Use suite=pipeline or loader."
        )
    if not any(options.times_data() for options in config.suite.values()):
        raise UsageError(
            f"{key} is a variant only where loading is timed, and this suite times none. Use suite=pipeline or loader."
        )


def note_original(plain: Tree, original: Tree, first_values: dict[str, Any]) -> None:
    """Stores in a variant's `baseline` the sections in which its original differs. Both configs are resolved."""
    unhashed = keys_of(plain).having(Role.UNHASHED)
    sections = {
        key: value
        for key, value in original.items()
        if value != plain[key] and (key in _FACTS_OF_FILES or not tree.is_under(key, unhashed))
    }
    plain["baseline"] |= {"first_values": first_values, "sections": sections or None}
