"""The Python functions that search for a setting, or predict whether one fits."""

import shlex
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas

from bench_runner.api.calling import (
    StrPath,
    as_frame,
    composer_for,
    heartbeat_for,
    positive_amount,
    positive_whole,
    progress_for,
    refresh_tables,
)
from bench_runner.config.compose.keywords import as_overrides
from bench_runner.core import units
from bench_runner.core.atomic import refuse_unusable
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree
from bench_runner.memory.fit import fit_here, plan_fit, submit_fit
from bench_runner.report import claims, export_page
from bench_runner.run.command import wait_for_result
from bench_runner.run.listener import Listener
from bench_runner.store.rows import sweep_rows
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep
from bench_runner.tuning.jobs import submit_search
from bench_runner.tuning.limits import Limits
from bench_runner.tuning.options import TuneOptions
from bench_runner.tuning.plan import SearchPlan, plan_search
from bench_runner.tuning.stored import answer_of
from bench_runner.tuning.tune import claim_sweep, open_session


def tune(
    *overrides: str,
    max_memory: int | str | None = None,
    max_latency: float | str | None = None,
    over: str | None = None,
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

    One value of `precision`, `optimize` or `cudnn_benchmark` fixes that key, and the others are searched. A list of
    several values names the settings to try. Real input of many sizes is replayed as it is, unless you give `suite`,
    `chunk_size` or `over`. Otherwise `over` is the size to search, by default `batch_size`.

    The limits are bytes, seconds, decibels and a share of one, or text such as "8GiB", "50ms", "40dB" and "99%".
    `is_best` marks the row that confirmed the answer, and `attrs` has the object of `tune --format json`. With `out`,
    the answer is exported into that folder.
    """
    if over not in (None, "batch_size", "chunk_size"):
        raise UsageError(f"over must be batch_size or chunk_size, not {over!r}.")
    lines = [*overrides, *as_overrides(settings)]
    options = TuneOptions(
        limits=Limits(
            memory_bytes=positive_amount("max_memory", max_memory, units.parse_size),
            latency_s=positive_amount("max_latency", max_latency, units.parse_seconds),
        ),
        over=over,
        step=positive_whole("step", step),
        max_size=positive_whole("max_size", max_size),
        max_error=positive_amount("max_error", max_error, units.parse_number),
        min_snr_db=positive_amount("min_snr", min_snr, units.parse_decibels),
        min_agreement=positive_amount("min_agreement", min_agreement, units.parse_part),
        budget_s=positive_amount("budget", budget, units.parse_seconds),
        out=None if out is None else str(Path(out).expanduser().absolute()),
        untrained=untrained,
        keep_samples=keep_samples,
    )
    start = time.monotonic()
    with heartbeat_for(progress) as heartbeat:
        heartbeat.began("planning the search")
        plan = plan_search(composer_for(config_dir), lines, options)
        heartbeat.note(plan.summary)
    command = shlex.join(["bench-runner", "tune", *lines, *options.as_flags()])
    store = Store(plan.config.output_dir)
    if plan.out:
        refuse_unusable(Path(plan.out))
    with progress_for(store, progress) as listener:
        if plan.config.launcher.runs_here:
            sweep, answer = _tune_here(store, plan, command, listener, planning_s=time.monotonic() - start)
        else:
            outcome = submit_search(store, plan, command, listener)
            sweep = outcome.sweep
            answer = {"sweep_id": sweep.id}
            if plan.config.launcher.waits:
                listener.began("waiting for the jobs")
                answer = wait_for_result(outcome)
    refresh_tables(store)
    frame = as_frame(store, sweep_rows(store, sweep))
    frame["is_best"] = False
    if answer.get("best"):
        frame["is_best"] = frame.run_id.isin([answer["best"]["run_id"]])
    for name, value in answer.items():
        frame.attrs[name] = value
    return frame


def _tune_here(
    store: Store, plan: SearchPlan, command: str, listener: Listener, planning_s: float
) -> tuple[Sweep, Tree]:
    """Returns the search's sweep, and the object of `tune --format json`."""
    with open_session(store, plan, listener) as session:
        session.budget.charge_s(planning_s)
        with claim_sweep(store, plan, command, listener) as sweep:
            result = session.search(sweep)
        record = session.export(result, export_page.page)
    answer = answer_of(sweep)
    assert answer is not None
    if record and plan.out:
        answer["export"] = claims.export_as_json(record, Path(plan.out))
    return sweep, answer


def fit(
    *overrides: str,
    max_memory: int | str | None = None,
    config_dir: StrPath | None = None,
    progress: bool = True,
    **settings: Any,
) -> pandas.DataFrame:
    """Predicts each benchmark's peak memory from small probes. The columns are the keys of `fit --format json`."""
    lines = [*overrides, *as_overrides(settings)]
    limit_bytes = positive_amount("max_memory", max_memory, units.parse_size)
    plan = plan_fit(composer_for(config_dir), lines)
    launcher = plan.config.launcher
    if not (launcher.runs_here or launcher.waits):
        raise UsageError("fit returns what its job predicts, so it has to wait for it. Drop launcher.wait=false.")
    words = ["bench-runner", "fit", *lines]
    if limit_bytes:
        words.append(f"--max-memory={limit_bytes:.0f}B")
        limit_bytes = int(limit_bytes)
    store = Store(plan.config.output_dir)
    with progress_for(store, progress) as listener:
        if launcher.runs_here:
            fits = list(map(asdict, fit_here(store, plan, limit_bytes, shlex.join(words), listener)))
        else:
            fits = wait_for_result(submit_fit(store, plan, limit_bytes, shlex.join(words), listener))
    refresh_tables(store)
    return pandas.DataFrame(fits)
