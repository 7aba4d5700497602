"""What the Python functions share: checking their arguments, showing progress, and returning a table."""

import io
import math
import shlex
import sys
import warnings
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import pandas

from bench_runner.config.compose.composer import Composer
from bench_runner.core import units
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row
from bench_runner.report.heartbeat import Heartbeat
from bench_runner.report.progress import Progress
from bench_runner.report.text import printable
from bench_runner.scripts.command import ScriptCommand
from bench_runner.store.parquet.arrow_tables import results_table
from bench_runner.store.parquet.collect import refresh
from bench_runner.store.parquet.ownership import NotOurs
from bench_runner.store.selection import name_and_file
from bench_runner.store.store import Store
from bench_runner.store.swept import extra_columns

StrPath = str | PathLike[str]


def reference_and_file(reference: StrPath | None, source: StrPath | None) -> tuple[str | None, Path | None]:
    """The name and the parquet file that a function's `reference` and `source` come to."""
    references = [] if reference is None else [str(reference)]
    return name_and_file(references, None if source is None else Path(source))


def composer_for(config_dir: StrPath | None) -> Composer:
    return Composer([] if config_dir is None else [Path(config_dir)])


def script_command(command: str | Sequence[StrPath]) -> ScriptCommand:
    """Returns the command that is given as one text, or as a list of words."""
    try:
        words = shlex.split(command) if isinstance(command, str) else [fspath(word) for word in command]
    except (TypeError, ValueError) as error:
        raise UsageError(f'Give the command as "python script.py", or as a list of strings ({error}).') from None
    return ScriptCommand.parse(words)


def script_and_seconds(
    script: str | Sequence[StrPath] | None, seconds: float | str | None
) -> tuple[ScriptCommand | None, float | None]:
    """Checks the arguments `script` and `seconds` of a function that may take its model from a script."""
    if script is None:
        if seconds is not None:
            raise UsageError("seconds is how long a script is recorded. Give script, or drop seconds.")
        return None, None
    return script_command(script), positive_amount("seconds", seconds, units.parse_run_time)


def heartbeat_for(is_shown: bool) -> Heartbeat:
    return Heartbeat(sys.stderr if is_shown else io.StringIO())


def progress_for(store: Store, is_shown: bool) -> Progress:
    return Progress(sys.stderr if is_shown else io.StringIO(), store)


def refresh_tables(store: Store, update: Callable[[Store], None] = refresh) -> None:
    """Brings the parquet files up to date. Someone else's file in their place becomes a warning."""
    try:
        update(store)
    except NotOurs as error:
        store.notices.append(str(error))


def positive_amount(name: str, value: float | str | None, parse: Callable[[str], float]) -> Any:
    """Returns an argument that is a number above zero, text with its unit, or None. Text is parsed."""
    try:
        amount = parse(value) if isinstance(value, str) else value
    except ValueError as error:
        raise UsageError(f"{name}: {error}.") from None
    if amount is None:
        return None
    if isinstance(amount, bool) or not isinstance(amount, Real) or not 0 < amount < math.inf:
        raise UsageError(f"{name} must be a number above zero, not {value!r}.")
    return amount


def positive_whole(name: str, value: int | None) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise UsageError(f"{name} must be a whole number from 1, not {value!r}.")
    return int(value)


def warn_about(store: Store, depth: int = 3) -> None:
    """Issues the store's warnings as Python's, at the user's line `depth` frames up."""
    for message in store.warnings:
        warnings.warn(printable(message), stacklevel=depth)


def as_frame(store: Store, rows: list[Row], **attrs: Any) -> pandas.DataFrame:
    """The rows with the types of results.parquet."""
    warn_about(store, depth=4)
    frame: pandas.DataFrame = results_table(rows, extra_columns(rows).values()).to_pandas()
    frame.attrs.update(attrs)
    return frame
