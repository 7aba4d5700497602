"""The Python functions that search for a setting, or predict whether one fits."""

import shlex
from collections import deque
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas

from bench_runner.api.calling import (
    StrPath,
    as_frame,
    composer_for,
    positive_amount,
    positive_whole,
    progress_for,
    refresh_tables,
)
from bench_runner.cli import tune as tune_command
from bench_runner.config.compose.keywords import as_overrides
from bench_runner.core import units
from bench_runner.core.atomic import refuse_unusable
from bench_runner.core.errors import BenchError, UsageError
from bench_runner.memory.fit import fit_here, plan_fit
from bench_runner.report import claims
from bench_runner.run.slurm.follow import until_ended
from bench_runner.store.rows import sweep_rows
from bench_runner.store.store import Store
from bench_runner.store.submission import Activity
from bench_runner.tuning.options import Search, TuneOptions
from bench_runner.tuning.search import Limits
from bench_runner.tuning.stored import answer_of
from bench_runner.tuning.tune import submit_tuning, tune_here


def tune(
    *overrides: str,
    max_memory: int | str | None = None,
    max_latency: float | str | None = None,
    over: str = "batch_size",
    step: int | None = None,
    max_size: int | None = None,
    max_error: float | None = None,
    min_snr: float | str | None = None,
    min_agreement: float | str | None = None,
    budget: float | str | None = None,
    out: StrPath | None = None,
    untrained: bool = False,
    keep_samples: bool = False,
    config_dir: StrPath | None = None,
    progress: bool = True,
    **settings: Any,
) -> pandas.DataFrame:
    """Finds the fastest way to run a model within the limits, and confirms it. Returns the rows of its probes.

    The limits are bytes, seconds, decibels and a share of one, or text such as "8GiB", "50ms", "40dB" and "99%".
    `is_best` marks the row that confirmed the answer, and `attrs` has the object of `tune --format json`. With `out`,
    the answer is exported into that folder.
    """
    if over not in ("batch_size", "chunk_size"):
        raise UsageError(f"over must be batch_size or chunk_size, not {over!r}.")
    lines = [*overrides, *as_overrides(settings)]
    limits = Limits(
        positive_amount("max_memory", max_memory, units.parse_size),
        positive_amount("max_latency", max_latency, units.parse_seconds),
    )
    wishes = TuneOptions(
        *(limits, over, positive_whole("step", step), positive_whole("max_size", max_size)),
        positive_amount("max_error", max_error, units.parse_number),
        positive_amount("min_snr", min_snr, units.parse_decibels),
        positive_amount("min_agreement", min_agreement, units.parse_part),
        positive_amount("budget", budget, units.parse_seconds),
        None if out is None else str(Path(out).expanduser().absolute()),
        untrained,
        keep_samples,
    )
    search = Search.plan(composer_for(config_dir), lines, wishes)
    command = shlex.join(["bench-runner", "tune", *lines, *wishes.as_options()])
    store, exported = Store(search.config.output_dir), {}
    if wishes.out:
        refuse_unusable(Path(wishes.out))
    with progress_for(store, progress) as listener:
        if search.config.launcher.runs_here:
            with tune_here(store, search, command, listener) as tuned:
                own = tuned.sweep
                if wishes.out and (record := tuned.export(listener, claims.page)):
                    exported = {"export": claims.export_as_json(record, Path(wishes.out))}
        else:
            own = submit_tuning(store, search, command, listener, tune_command.run_in_job).sweep
            if search.config.launcher.waits:
                deque(until_ended(own, Activity.of(own), lambda states: None), maxlen=0)
    refresh_tables(store)
    if (answer := answer_of(own)) is None and search.config.launcher.waits:
        raise BenchError(f"The job of sweep {own.id} ended without an answer. See: bench-runner logs {own.id}")
    frame = as_frame(store, sweep_rows(store, own))
    frame["is_best"] = frame.run_id.isin([answer["best"]["run_id"]] if answer and answer["best"] else [])
    for name, value in ((answer or {"sweep_id": own.id}) | exported).items():
        frame.attrs[name] = value
    return frame


def fit(
    *overrides: str,
    max_memory: int | str | None = None,
    config_dir: StrPath | None = None,
    progress: bool = True,
    **settings: Any,
) -> pandas.DataFrame:
    """Predicts each benchmark's peak memory from small probes. The columns are the keys of `fit --format json`."""
    lines, limit = [*overrides, *as_overrides(settings)], positive_amount("max_memory", max_memory, units.parse_size)
    plan = plan_fit(composer_for(config_dir), lines)
    if not plan.config.launcher.runs_here:
        raise UsageError("A prediction on SLURM prints its result, so run it as `bench-runner fit`.")
    store, options = Store(plan.config.output_dir), [f"--max-memory={limit:.0f}B"] if limit else []
    with progress_for(store, progress) as listener:
        command = shlex.join(["bench-runner", "fit", *lines, *options])
        fits = fit_here(store, plan.experiments, limit and int(limit), command, listener)
    refresh_tables(store)
    return pandas.DataFrame(list(map(asdict, fits)))
