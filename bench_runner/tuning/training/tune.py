"""Runs `tune` on a training script, from its plan to its export."""

import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from bench_runner.core.atomic import new_folder
from bench_runner.core.tree import Tree
from bench_runner.exporting import layout
from bench_runner.exporting.launcher.run import NO_GAIN
from bench_runner.run.interrupts import signals_interrupt
from bench_runner.run.listener import Listener
from bench_runner.store.store import Store
from bench_runner.tuning.training.folder import write_setting
from bench_runner.tuning.training.plan import TrainingPlan
from bench_runner.tuning.training.result import TrainingResult
from bench_runner.tuning.training.runs import ScriptRunner
from bench_runner.tuning.training.search import search
from bench_runner.tuning.training.session import TrainingSession


def tune_training(
    store: Store, plan: TrainingPlan, listener: Listener, write_pages: Callable[[TrainingResult, Path], None]
) -> TrainingResult:
    """Without `plan.out`, a setting that gains is exported into the store."""
    with signals_interrupt(), tempfile.TemporaryDirectory(prefix="bench-runner-") as scratch:
        listener.began("running the script as it is")
        session = TrainingSession(ScriptRunner(plan.command, Path(scratch), listener), plan.limits)
        result = search(session, listener)
    if result.problem or not (plan.out or result.claim):
        return result
    out = Path(plan.out or store.exports_dir / time.strftime("%Y%m%d-%H%M%S"))
    with new_folder(out) as folder:
        write_setting(folder, result.setting, result.target)
        record = {name: value for name, value in as_json(result).items() if name in ("setting", "script", "curve")}
        (folder / layout.TRAINING).write_text(json.dumps({"format": 1} | record), encoding="utf-8")
        if not result.claim:
            (folder / NO_GAIN).write_text("No change was proven to be faster, so run.py starts the script as it is.\n")
        write_pages(result, folder)
    if not plan.out:
        store.hide_from_git()
    result.folder = out
    return result


def as_json(result: TrainingResult) -> Tree:
    trials = [asdict(trial) for trial in result.trials]
    answer = {
        "benchmark": "train",
        "setting": asdict(result.setting),
        "changes": result.setting.changes(),
        "script": result.claim and asdict(result.claim),
        "baseline_steps_per_s": result.baseline_steps_per_s,
        "curve": result.curve and asdict(result.curve),
        "trials": trials,
        "runs": result.runs,
        "elapsed_s": result.elapsed_s,
        "folder": result.folder and str(result.folder),
        "notes": result.notes,
        "problem": result.problem,
    }
    finite: Tree = json.loads(json.dumps(answer), parse_constant=lambda _: None)  # JSON has no NaN.
    return finite
