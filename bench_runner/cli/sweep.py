"""The commands that start, resume and stop sweeps."""

import shlex
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace

from bench_runner.cli import attach
from bench_runner.cli.composing import composer_of
from bench_runner.cli.print_config import print_config
from bench_runner.cli.upkeep import refresh_parquet, warn_of_damage
from bench_runner.config.compose.composer import Composer
from bench_runner.config.experiment import Plan
from bench_runner.config.planning.planner import Planner
from bench_runner.core import units
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row
from bench_runner.report.console import make_console, say
from bench_runner.report.jobs import describe_queue, lost_jobs
from bench_runner.report.packing import print_packing
from bench_runner.report.profiles import print_profiles
from bench_runner.report.progress import Progress
from bench_runner.report.recommendation import print_advice
from bench_runner.report.terminal import print_plan, print_results
from bench_runner.report.text import describe_counts, short_path, store_option
from bench_runner.run import sweep as sweeps
from bench_runner.run.sweep import Outcome
from bench_runner.scripts.command import ScriptCommand
from bench_runner.scripts.recording.planning import ScriptPlanner
from bench_runner.status import Status, is_failure
from bench_runner.store.rows import sweep_rows
from bench_runner.store.store import Store
from bench_runner.store.submission import Activity, submissions_of
from bench_runner.store.sweep import Sweep

Epilogue = Callable[[list[Row]], None]


def run(arguments: Namespace) -> int:
    composer = composer_of(arguments)
    if arguments.info:
        composer.print_info(arguments.info, arguments.overrides)
        return 0
    plan = _plan(composer, arguments)
    if arguments.cfg:
        print_config(plan, composer, arguments)
        return 0
    return launch(plan, arguments.command_line)


def _plan(composer: Composer, arguments: Namespace) -> Plan:
    if arguments.script is None:
        return Planner(composer, arguments.overrides, arguments.multirun).plan()
    command = ScriptCommand.parse(arguments.script)
    planner = ScriptPlanner(composer, arguments.overrides, arguments.multirun)
    with Progress(sys.stderr, Store(arguments.output_dir)) as progress:
        return planner.record_and_plan(command, arguments.seconds, progress)


def launch(plan: Plan, command_line: str, epilogue: Epilogue | None = None, with_advice: bool = True) -> int:
    """Runs a plan and prints its results. `epilogue` prints more below them."""
    store = Store(plan.config.output_dir)
    messages = make_console(sys.stderr)
    for warning in plan.warnings:
        say(messages, f"warning: {warning}", "yellow")
    if plan.config.dry_run:
        _dry_run(store, plan)
        return 0
    with Progress(sys.stderr, store) as progress:
        outcome = sweeps.start(store, plan, command_line, progress)
    return _see_through(store, outcome, epilogue, with_advice)


def _dry_run(store: Store, plan: Plan) -> None:
    console = make_console(sys.stdout)
    messages = make_console(sys.stderr)
    rows, preview = sweeps.dry_run(store, plan, Progress(sys.stderr, store))
    print_plan(console, rows)
    if preview:
        print_packing(console, preview)
    planned = units.counted(len(plan.experiments), "experiment")
    say(messages, f"{planned}; nothing ran. To run one: bench-runner reproduce SIGNATURE{store_option(store)}")


def resume(arguments: Namespace) -> int:
    from bench_runner.cli import tune  # which an ordinary sweep need not wait for
    from bench_runner.tuning.stored import unfinished_search

    store = Store(arguments.output_dir)
    sweep = store.find_sweep(arguments.reference)
    planner = Planner(Composer(arguments.config_dir), arguments.overrides, multirun=True)
    search = unfinished_search(sweep)
    if search and not Activity.of(sweep).live_jobs:
        relaunched = [replace(setting, plain=planner.relaunch(setting.plain)) for setting in search.experiments]
        return tune.run_search(replace(search, experiments=relaunched), sweep.command, sweep=sweep)
    with Progress(sys.stderr, store) as progress:
        outcome = sweeps.resume(store, sweep, arguments.retry, progress, planner.relaunch)
    live = [] if outcome.submission else Activity.of(sweep).live_jobs
    if live:
        print(f"The rest of sweep {sweep.id} is still queued. {describe_queue(live)}", flush=True)
        attach.say_how_to_follow(store, sweep)
        return int(bool(outcome.stopped_by))
    return _see_through(store, outcome)


def follow(store: Store, sweep: Sweep) -> int:
    """Follows a sweep's jobs for `status --follow`, and returns the exit code."""
    submissions = submissions_of(sweep)
    if submissions and not submissions[-1].jobs[0].assignments:
        return attach.follow_command(store, sweep, submissions[-1])
    if sweep.live_claim():
        raise UsageError(f"Sweep {sweep.id} is being run by a command, which shows its progress itself.")
    if not attach.follow_sweep(store, sweep):
        return 1
    return _conclude(store, Outcome(sweep))


def cancel(arguments: Namespace) -> int:
    store = Store(arguments.output_dir)
    sweep = store.find_sweep(arguments.reference)
    state = "was cancelled" if sweeps.cancel(sweep) else "is not running"
    refresh_parquet(store)
    print(f"Sweep {sweep.id} {state}: {describe_counts(sweep_rows(store, sweep))}.")
    return 0


def _see_through(store: Store, outcome: Outcome, epilogue: Epilogue | None = None, with_advice: bool = True) -> int:
    """Follows the sweep's jobs if it has any and the launcher waits, and then prints its results."""
    if outcome.submission:
        if not attach.announce(store, outcome.sweep, outcome.submission):
            return 0
        if not attach.follow_sweep(store, outcome.sweep, outcome.submission):
            return 1
    return _conclude(store, outcome, epilogue, with_advice)


def _conclude(store: Store, outcome: Outcome, epilogue: Epilogue | None = None, with_advice: bool = True) -> int:
    """Prints the results of a sweep that has ended, and returns the exit code."""
    sweep = outcome.sweep
    messages = make_console(sys.stderr)
    is_collected = refresh_parquet(store)  # first, in case the terminal is gone
    activity = Activity.of(sweep)
    rows = sweep_rows(store, sweep, activity)
    say(messages)
    print_results(make_console(sys.stdout), rows, store, with_memory=len({row["position"] for row in rows}) == 1)
    print_profiles(make_console(sys.stdout), rows)
    if epilogue:
        epilogue(rows)
    if with_advice:
        print_advice(make_console(sys.stdout), rows, store)
    sys.stdout.flush()
    warn_of_damage(store)
    for line in filter(None, [outcome.stopped_by, *lost_jobs(activity, rows)]):
        say(messages, line, "red")
    summary = f"Sweep {sweep.id}: {describe_counts(rows)}."
    if is_collected:
        summary += f" Results: {shlex.quote(short_path(store.results_path))}"
    say(messages, summary)
    if any(row["status"] == Status.CANCELLED for row in rows):
        say(messages, f"To run the rest: bench-runner resume {sweep.id}{store_option(store)}")
    has_failures = any(is_failure(row["status"], row["config"]["strict"]) for row in rows)
    return int(bool(outcome.stopped_by) or not is_collected or has_failures)
