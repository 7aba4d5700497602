"""The `fit` command."""

import json
import sys
from argparse import Namespace
from dataclasses import asdict

from bench_runner.cli import attach
from bench_runner.cli.composing import composer_of
from bench_runner.cli.upkeep import refresh_parquet
from bench_runner.config.experiment import Plan
from bench_runner.memory.fit import Fit, fit_here, fit_in_job, plan_fit, plan_script_fit, submit_fit
from bench_runner.report.console import make_console, say
from bench_runner.report.predictions import print_fits
from bench_runner.report.progress import Progress
from bench_runner.run.command_job import CommandJob
from bench_runner.scripts.command import ScriptCommand
from bench_runner.store.store import Store


def run(arguments: Namespace) -> int:
    plan = _plan(arguments)
    store = Store(plan.config.output_dir)
    for warning in plan.warnings:
        say(make_console(sys.stderr), f"warning: {warning}", "yellow")
    command = arguments.command_line
    with Progress(sys.stderr, store) as progress:
        if not plan.config.launcher.runs_here:
            outcome = submit_fit(store, plan, arguments.max_memory, command, progress, output_format=arguments.format)
            return attach.see_command_through(store, outcome)
        fits = fit_here(store, plan, arguments.max_memory, command, progress)
    return _conclude(store, fits, arguments.format)


def _plan(arguments: Namespace) -> Plan:
    composer = composer_of(arguments)
    if arguments.script is None:
        return plan_fit(composer, arguments.overrides)
    command = ScriptCommand.parse(arguments.script)
    with Progress(sys.stderr, Store(arguments.output_dir)) as progress:
        return plan_script_fit(composer, arguments.overrides, command, arguments.seconds, progress)


def serve(job: CommandJob, progress: Progress) -> int:
    """Runs the command on a job's node."""
    with progress:
        fits = fit_in_job(job, progress)
    return _conclude(job.store, fits, job.request.arguments["output_format"])


def _conclude(store: Store, fits: list[Fit], output_format: str) -> int:
    """Prints the predictions, and returns the exit code."""
    if output_format == "json":
        print(json.dumps([asdict(fit) for fit in fits], indent=1))
    else:
        say(make_console(sys.stderr))
        print_fits(make_console(sys.stdout), fits)
    sys.stdout.flush()
    refresh_parquet(store)
    return 1 if any(fit.error for fit in fits) else 0
