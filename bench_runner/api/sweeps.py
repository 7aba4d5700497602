"""The Python functions that run sweeps."""

import shlex
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas

from bench_runner.api.calling import StrPath, as_frame, composer_for, progress_for, refresh_tables, script_and_seconds
from bench_runner.config.compose.keywords import as_overrides, spell
from bench_runner.config.experiment import Plan
from bench_runner.config.output_dir import output_dir_of
from bench_runner.config.planning.listed_points import ListedPoint, Settings, list_points
from bench_runner.config.planning.planner import Planner
from bench_runner.core.errors import BenchError, UsageError
from bench_runner.core.row import Row
from bench_runner.report.grids import describe_change, mixed_environments
from bench_runner.report.reproduction import reproduction_as_json
from bench_runner.report.text import printable
from bench_runner.run import sweep as sweeps
from bench_runner.run.grid import GridChange, preview_grid, run_grid
from bench_runner.run.listener import Listener
from bench_runner.run.reproduce import find_replay, plan_replay
from bench_runner.run.slurm.follow import follow
from bench_runner.run.sweep import Outcome
from bench_runner.scripts.recording.planning import ScriptPlanner
from bench_runner.store.rows import sweep_rows
from bench_runner.store.store import Store
from bench_runner.store.submission import Activity

if TYPE_CHECKING:
    from torch import nn


def sweep(
    *overrides: str | Iterable[Settings],
    script: str | Sequence[StrPath] | None = None,
    seconds: float | str | None = None,
    config_dir: StrPath | None = None,
    progress: bool = True,
    **settings: Any,
) -> pandas.DataFrame:
    """Runs every combination of the settings, and returns their rows as results.parquet has them.

    One positional argument may be a list or a generator of [points](../guides/python.md#a-grid-of-points), each a dict
    of settings or a list of overrides. With a `name`, points that the grid has measured before are not measured again,
    and the table's `attrs` has the signatures that are `new`, and those that `left` the grid.

    `script` is what follows `--`, as one text or as a list of words. Its modules are then the models. It is recorded
    for at most `seconds`.
    """
    lines = [*_texts_in(overrides), *as_overrides(settings)]
    points = _points_in(overrides)
    composer = composer_for(config_dir)
    command, recorded_s = script_and_seconds(script, seconds)
    if points:
        if command:
            raise UsageError("A script takes no list of points. Give lists as keywords, such as batch_size=[1, 8].")
        plan = Planner(composer, lines, multirun=True).plan_listed(points)
        words = ["bench_runner.sweep", "POINTS", *lines]
        if plan.config.name:
            return _run_grid(plan.config.name, plan, words, progress)
        return _run_plan(plan, words, progress)
    if command is None:
        return _run_plan(Planner(composer, lines, multirun=True).plan(), ["bench-runner", "-m", *lines], progress)
    with progress_for(Store(output_dir_of(lines)), progress) as listener:
        plan = ScriptPlanner(composer, lines, multirun=True).record_and_plan(command, recorded_s, listener)
    return _run_plan(plan, ["bench-runner", "-m", *lines, "--", *command.words], progress)


def benchmark(
    module: "nn.Module",
    example: Any,
    *overrides: str | Iterable[Settings],
    task: str = "generic",
    keep_values: bool = False,
    config_dir: StrPath | None = None,
    progress: bool = True,
    **settings: Any,
) -> pandas.DataFrame:
    """Sweeps a copy of a module, with its weights.

    `example` is its input, several of them, or a shape such as `("batch", 3, "chunk", "chunk")`. A tensor's first
    axis is the batch. Outputs are verified on its values. Steps are timed on noise of its shapes and types, unless
    `keep_values` is set or it holds more than tensors.
    """
    from bench_runner.models.examples.describing import describe_example
    from bench_runner.models.pickled import save_module

    lines = [*_texts_in(overrides), *as_overrides(settings)]
    folder = Store(output_dir_of(lines)).modules_dir
    described, batch_size, values = describe_example(example, keep_values, folder)
    file = save_module(module, folder)
    model = {"target": None, "pickle": file, "label": type(module).__name__, "task": task}
    model_lines = [
        "model=custom",
        *as_overrides({"model": model, "batch_size": batch_size}),
        *(f"model.{key}={spell(value, 'example')}" for key, value in described.items()),
    ]
    if values and not any(line.lstrip("+").startswith(("data=", "verify.input=")) for line in lines):
        model_lines += as_overrides({"verify": {"input": values}})
    return sweep(*model_lines, *overrides, config_dir=config_dir, progress=progress, **settings)


def reproduce(
    reference: str | None,
    *overrides: str,
    source: StrPath | None = None,
    snapshot: bool = False,
    trust: bool = False,
    config_dir: StrPath | None = None,
    progress: bool = True,
    **settings: Any,
) -> pandas.DataFrame:
    """Runs a signature or a sweep again, and returns the new rows.

    It comes from the store, or from the bundle or parquet file `source`. The table's `attrs["reproduction"]` is the
    object of `reproduce --format json`.
    """
    lines = [*overrides, *as_overrides(settings)]
    file = None if source is None else Path(source)
    store = Store(output_dir_of(lines))
    replay = find_replay(store, reference, lines, file, trust)
    plan = plan_replay(Planner(composer_for(config_dir), replay.overrides, multirun=True), replay, snapshot)
    frame = _run_plan(plan, ["bench-runner", "reproduce", *filter(None, [reference]), "-m", *lines], progress)
    rows = [] if plan.config.dry_run else sweep_rows(store, store.find_sweep(frame.attrs["sweep_id"]))
    frame.attrs["reproduction"] = reproduction_as_json(replay, plan, rows)
    return frame


def _texts_in(arguments: Iterable[object]) -> list[str]:
    return [argument for argument in arguments if isinstance(argument, str)]


def _points_in(arguments: Iterable[str | Iterable[Settings]]) -> list[ListedPoint]:
    """The points among the positional arguments. The list is empty if those are all overrides."""
    given = [argument for argument in arguments if not isinstance(argument, str)]
    if len(given) > 1:
        raise UsageError("Give all points in one list or generator. Other positional arguments are overrides, as text.")
    return list_points(given[0]) if given else []


def _run_plan(plan: Plan, words: list[str], is_shown: bool) -> pandas.DataFrame:
    """Runs a plan and returns its rows. `words` are those of the command that would do the same."""
    store = Store(plan.config.output_dir)
    _warn(plan.warnings)
    if plan.config.dry_run:
        return as_frame(store, sweeps.dry_run(store, plan, Listener())[0])
    with progress_for(store, is_shown) as progress:
        outcome = sweeps.start(store, plan, shlex.join(words), progress)
        _wait_for_jobs(store, plan, outcome, progress)
    return as_frame(store, _rows_of(store, outcome), sweep_id=outcome.sweep.id)


def _run_grid(name: str, plan: Plan, words: list[str], is_shown: bool) -> pandas.DataFrame:
    """Measures what is new in a named grid, and returns the rows of all its points."""
    store = Store(plan.config.output_dir)
    _warn(plan.warnings)
    with progress_for(store, is_shown) as progress:

        def announce(change: GridChange) -> None:
            for line in describe_change(name, plan.experiments, change):
                progress.note(line)

        if plan.config.dry_run:
            change = preview_grid(store, name, plan)
            announce(change)
            return as_frame(store, sweeps.dry_run(store, plan, Listener())[0], **change.signatures())
        outcome, change = run_grid(store, name, plan, shlex.join(words), progress, announce)
        _wait_for_jobs(store, plan, outcome, progress)
    rows = _rows_of(store, outcome)
    _warn(mixed_environments(rows))
    return as_frame(store, rows, sweep_id=outcome.sweep.id, **change.signatures())


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(printable(message), stacklevel=4)


def _wait_for_jobs(store: Store, plan: Plan, outcome: Outcome, listener: Listener) -> None:
    """Follows the sweep's jobs if the launcher waits. A grid may have some in the queue from an earlier call."""
    if outcome.stopped_by or not plan.config.launcher.waits:
        return
    submitted = outcome.submission.jobs if outcome.submission else []
    if submitted or Activity.of(outcome.sweep).live_jobs:
        follow(store, outcome.sweep, listener, lambda states: None, submitted)


def _rows_of(store: Store, outcome: Outcome) -> list[Row]:
    """The sweep's rows. Raises if it was stopped early."""
    refresh_tables(store)
    if outcome.stopped_by:
        message = f"{outcome.stopped_by} To run the rest: bench-runner resume {outcome.sweep.id}"
        if outcome.is_interrupted:
            raise KeyboardInterrupt(message)
        raise BenchError(message)
    return sweep_rows(store, outcome.sweep)
