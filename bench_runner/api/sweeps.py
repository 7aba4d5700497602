"""The Python functions that run sweeps."""

import shlex
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas

from bench_runner.api.calling import StrPath, as_frame, composer_for, progress_for, refresh_tables, script_and_seconds
from bench_runner.config.compose.keywords import as_overrides, spell
from bench_runner.config.experiment import Plan
from bench_runner.config.output_dir import output_dir_of
from bench_runner.config.planning.planner import Planner
from bench_runner.core.errors import BenchError
from bench_runner.report.text import printable
from bench_runner.run import sweep as sweeps
from bench_runner.run.listener import Listener
from bench_runner.run.reproduce import find_originals, plan_replay
from bench_runner.run.slurm.follow import follow
from bench_runner.scripts.recording.planning import ScriptPlanner
from bench_runner.store.rows import sweep_rows
from bench_runner.store.store import Store

if TYPE_CHECKING:
    from torch import nn


def sweep(
    *overrides: str,
    script: str | Sequence[StrPath] | None = None,
    seconds: float | str | None = None,
    config_dir: StrPath | None = None,
    progress: bool = True,
    **settings: Any,
) -> pandas.DataFrame:
    """Runs every combination of the settings, and returns their rows as results.parquet has them.

    `script` is what follows `--`, as one text or as a list of words. Its modules are then the models. It is recorded
    for at most `seconds`.
    """
    lines = [*overrides, *as_overrides(settings)]
    composer = composer_for(config_dir)
    command, recorded_s = script_and_seconds(script, seconds)
    if command is None:
        return _run_plan(Planner(composer, lines, multirun=True).plan(), ["-m", *lines], progress)
    with progress_for(Store(output_dir_of(lines)), progress) as listener:
        plan = ScriptPlanner(composer, lines, multirun=True).record_and_plan(command, recorded_s, listener)
    return _run_plan(plan, ["-m", *lines, "--", *command.words], progress)


def benchmark(
    module: "nn.Module",
    example: Any,
    *overrides: str,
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

    lines = [*overrides, *as_overrides(settings)]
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
    return sweep(*model_lines, *lines, config_dir=config_dir, progress=progress)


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
    """Runs a signature or a sweep again, from the store or from the parquet file `source`, and returns the new rows."""
    lines = [*overrides, *as_overrides(settings)]
    file = None if source is None else Path(source)
    originals = find_originals(Store(output_dir_of(lines)), reference, file, trust)
    plan = plan_replay(Planner(composer_for(config_dir), lines, multirun=True), originals, snapshot)
    return _run_plan(plan, ["reproduce", *filter(None, [reference]), "-m", *lines], progress)


def _run_plan(plan: Plan, words: list[str], is_shown: bool) -> pandas.DataFrame:
    """Runs a plan and returns its rows. `words` are those of the command that would do the same."""
    store = Store(plan.config.output_dir)
    for warning in plan.warnings:
        warnings.warn(printable(warning), stacklevel=3)
    if plan.config.dry_run:
        return as_frame(store, sweeps.dry_run(store, plan, Listener())[0])
    with progress_for(store, is_shown) as progress:
        outcome = sweeps.start(store, plan, shlex.join(["bench-runner", *words]), progress)
        if outcome.submission and plan.config.launcher.waits:
            follow(store, outcome.sweep, progress, lambda states: None, outcome.submission.jobs)
    refresh_tables(store)
    if outcome.stopped_by:
        message = f"{outcome.stopped_by} To run the rest: bench-runner resume {outcome.sweep.id}"
        if outcome.is_interrupted:
            raise KeyboardInterrupt(message)
        raise BenchError(message)
    frame = as_frame(store, sweep_rows(store, outcome.sweep))
    frame.attrs["sweep_id"] = outcome.sweep.id
    return frame
