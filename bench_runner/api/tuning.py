"""The Python functions that search for a setting, or predict whether one fits."""

import shlex
import time
from collections.abc import Sequence
from dataclasses import asdict, fields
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
    script_and_seconds,
)
from bench_runner.config.compose.composer import Composer
from bench_runner.config.compose.keywords import as_overrides
from bench_runner.config.config import Config
from bench_runner.core import units
from bench_runner.core.atomic import refuse_unusable
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree
from bench_runner.memory.fit import fit_here, plan_fit, plan_script_fit, submit_fit
from bench_runner.report import claims, export_page, script_tuning, training_script
from bench_runner.run.command import wait_for_result
from bench_runner.run.listener import Listener
from bench_runner.run.sweep import Outcome
from bench_runner.scripts.command import ScriptCommand
from bench_runner.store.rows import sweep_rows
from bench_runner.store.store import Store
from bench_runner.tuning.jobs import submit_script, submit_search
from bench_runner.tuning.limits import Limits
from bench_runner.tuning.options import TuneOptions
from bench_runner.tuning.plan import SearchPlan, plan_search
from bench_runner.tuning.script.plan import ScriptPlan, plan_script
from bench_runner.tuning.script.tune import ScriptTuner
from bench_runner.tuning.stored import answer_of
from bench_runner.tuning.training.plan import TrainingPlan
from bench_runner.tuning.training.result import Trial
from bench_runner.tuning.training.tune import tune_training
from bench_runner.tuning.tune import claim_sweep, open_session


def tune(
    *overrides: str,
    script: str | Sequence[StrPath] | None = None,
    seconds: float | str | None = None,
    max_memory: int | str | None = None,
    max_latency: float | str | None = None,
    over: str | None = None,
    step: int | None = None,
    max_size: int | None = None,
    max_error: float | None = None,
    min_snr: float | str | None = None,
    min_agreement: float | str | None = None,
    max_wer: float | str | None = None,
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
    the answer is exported into that folder. `script` is what would follow `--`, such as `"python infer.py"`.
    For a script that trains, each row is a change that was tried.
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
        max_wer=positive_amount("max_wer", max_wer, units.parse_part),
        budget_s=positive_amount("budget", budget, units.parse_seconds),
        out=None if out is None else str(Path(out).expanduser().absolute()),
        untrained=untrained,
        keep_samples=keep_samples,
    )
    words = ["bench-runner", "tune", *lines, *options.as_flags()]
    composer = composer_for(config_dir)
    command, recorded_s = script_and_seconds(script, seconds)
    if command is None:
        store, answer = _tune_model(composer, lines, options, shlex.join(words), progress)
    else:
        with heartbeat_for(progress) as heartbeat:
            plan = plan_script(composer, lines, options, command, recorded_s, heartbeat)
        store, answer = _tune_script(plan, shlex.join([*words, *_script_words(command, recorded_s)]), progress)
    if "trials" in answer:
        return _frame_of_trials(answer)
    refresh_tables(store)
    answers = answer.get("modules", [answer])
    rows = [row for found in answers for row in sweep_rows(store, store.find_sweep(found["sweep_id"]))]
    frame = as_frame(store, rows)
    frame["is_best"] = False
    best = [found["best"]["run_id"] for found in answers if found.get("best")]
    if best:
        frame["is_best"] = frame.run_id.isin(best)
    for name, value in answer.items():
        frame.attrs[name] = value
    return frame


def _frame_of_trials(answer: Tree) -> pandas.DataFrame:
    frame = pandas.DataFrame(answer["trials"], columns=[field.name for field in fields(Trial)])
    frame["is_best"] = [setting == answer["setting"] for setting in frame["setting"]]
    for name, value in answer.items():
        frame.attrs[name] = value
    return frame


def _script_words(command: ScriptCommand, seconds: float | None) -> list[str]:
    if seconds is None:
        return ["--", *command.words]
    return [f"--seconds={seconds:g}", "--", *command.words]


def _tune_model(
    composer: Composer, lines: list[str], options: TuneOptions, command: str, progress: bool
) -> tuple[Store, Tree]:
    """Returns the store, and the object of `tune --format json`."""
    start = time.monotonic()
    with heartbeat_for(progress) as heartbeat:
        heartbeat.began("planning the search")
        plan = plan_search(composer, lines, options)
        heartbeat.note(plan.summary)
    store = Store(plan.config.output_dir)
    if plan.out:
        refuse_unusable(Path(plan.out))
    with progress_for(store, progress) as listener:
        if plan.config.launcher.runs_here:
            return store, _tune_here(store, plan, command, listener, planning_s=time.monotonic() - start)
        return store, _answer_of_jobs(submit_search(store, plan, command, listener), plan.config, listener)


def _tune_script(plan: ScriptPlan | TrainingPlan, command: str, progress: bool) -> tuple[Store, Tree]:
    store = Store(plan.config.output_dir)
    with progress_for(store, progress) as listener:
        if not plan.config.launcher.runs_here:
            return store, _answer_of_jobs(submit_script(store, plan, command, listener), plan.config, listener)
        if isinstance(plan, TrainingPlan):
            return store, training_script.as_json(tune_training(store, plan, listener, training_script.write_pages))
        tuner = ScriptTuner(
            store=store,
            plan=plan,
            command_line=command,
            listener=listener,
            module_page=export_page.page,
            script_page=script_tuning.page,
        )
        return store, script_tuning.as_json(tuner.run())


def _answer_of_jobs(outcome: Outcome, config: Config, listener: Listener) -> Tree:
    if not config.launcher.waits:
        return {"sweep_id": outcome.sweep.id}
    listener.began("waiting for the jobs")
    answer: Tree = wait_for_result(outcome)
    return answer


def _tune_here(store: Store, plan: SearchPlan, command: str, listener: Listener, planning_s: float) -> Tree:
    with open_session(store, plan, listener) as session:
        session.budget.charge_s(planning_s)
        with claim_sweep(store, plan, command, listener) as sweep:
            result = session.search(sweep)
        record = session.export(result, export_page.page)
    answer = answer_of(sweep)
    assert answer is not None
    if record and plan.out:
        answer["export"] = claims.export_as_json(record, Path(plan.out))
    return answer


def fit(
    *overrides: str,
    script: str | Sequence[StrPath] | None = None,
    seconds: float | str | None = None,
    max_memory: int | str | None = None,
    config_dir: StrPath | None = None,
    progress: bool = True,
    **settings: Any,
) -> pandas.DataFrame:
    """Predicts each benchmark's peak memory from small probes. The columns are the keys of `fit --format json`."""
    lines = [*overrides, *as_overrides(settings)]
    limit_bytes = positive_amount("max_memory", max_memory, units.parse_size)
    command, recorded_s = script_and_seconds(script, seconds)
    script_words = []
    if command is None:
        plan = plan_fit(composer_for(config_dir), lines)
    else:
        script_words = _script_words(command, recorded_s)
        with heartbeat_for(progress) as heartbeat:
            plan = plan_script_fit(composer_for(config_dir), lines, command, recorded_s, heartbeat)
    launcher = plan.config.launcher
    if not (launcher.runs_here or launcher.waits):
        raise UsageError("fit returns what its job predicts, so it has to wait for it. Drop launcher.wait=false.")
    words = ["bench-runner", "fit", *lines]
    if limit_bytes:
        words.append(f"--max-memory={limit_bytes:.0f}B")
        limit_bytes = int(limit_bytes)
    words += script_words
    store = Store(plan.config.output_dir)
    with progress_for(store, progress) as listener:
        if launcher.runs_here:
            fits = list(map(asdict, fit_here(store, plan, limit_bytes, shlex.join(words), listener)))
        else:
            fits = wait_for_result(submit_fit(store, plan, limit_bytes, shlex.join(words), listener))
    refresh_tables(store)
    return pandas.DataFrame(fits)
