"""The `fit` command."""

import json
import sys
from argparse import Namespace
from dataclasses import asdict
from functools import partial
from pathlib import Path

from bench_runner.cli import attach
from bench_runner.cli.upkeep import refresh_parquet
from bench_runner.config.compose.composer import Composer
from bench_runner.config.experiment import Experiment
from bench_runner.core.tree import Tree
from bench_runner.memory.fit import Fit, fit_here, fit_in, plan_fit, submit_fit
from bench_runner.report.console import make_console, say
from bench_runner.report.predictions import print_fits
from bench_runner.report.progress import Progress
from bench_runner.run.launcher import JobCommand
from bench_runner.run.sweep import device_kind_for
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep


def run(arguments: Namespace) -> int:
    plan, limit = plan_fit(Composer(arguments.config_dir), arguments.overrides), arguments.max_memory
    store = Store(plan.config.output_dir)
    for warning in plan.warnings:
        say(make_console(sys.stderr), f"warning: {warning}", "yellow")

    def job_for(sweep: Sweep, experiments: list[Experiment]) -> JobCommand:
        return partial(run_in_job, str(sweep.folder), list(map(asdict, experiments)), limit, arguments.format)

    with Progress(sys.stderr, store) as progress:
        if not plan.config.launcher.runs_here:
            return attach.see_command_through(store, submit_fit(store, plan, arguments.command_line, progress, job_for))
        fits = fit_here(store, plan.experiments, limit, arguments.command_line, progress)
    return _conclude(store, fits, arguments.format)


def run_in_job(sweep_folder: str, planned: list[Tree], limit: int | None, form: str) -> int:
    """Queued jobs have pickled its name and arguments."""
    sweep, experiments = Sweep.load(Path(sweep_folder)), [Experiment(**one) for one in planned]
    store = Store(sweep.folder.parents[1])
    with Progress(sys.stderr, store) as progress:
        fits = fit_in(store, sweep, experiments, limit, progress, device_kind_for(experiments[0].config))
    return _conclude(store, fits, form)


def _conclude(store: Store, fits: list[Fit], form: str) -> int:
    if form == "json":
        print(json.dumps(list(map(asdict, fits)), indent=1))
    else:
        say(make_console(sys.stderr))
        print_fits(make_console(sys.stdout), fits)
    sys.stdout.flush()
    refresh_parquet(store)
    return int(any(one.error for one in fits))
