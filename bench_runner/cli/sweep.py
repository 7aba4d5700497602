"""The commands that start, resume and stop sweeps."""

import shlex
import sys
from argparse import Namespace
from collections.abc import Callable

import yaml

from bench_runner import units
from bench_runner.cli.browse import describe_counts, refresh_parquet, warn_of_damage
from bench_runner.errors import UsageError
from bench_runner.experiment import tree
from bench_runner.experiment.composer import Composer
from bench_runner.experiment.experiment import Plan
from bench_runner.experiment.planner import Planner
from bench_runner.launch import local
from bench_runner.report.progress import Progress
from bench_runner.report.recommendation import print_advice
from bench_runner.report.terminal import make_console, print_plan, print_results, say
from bench_runner.report.text import short_path, store_option
from bench_runner.results.store import Store
from bench_runner.results.table import Row, planned_row, sweep_rows
from bench_runner.status import Status, is_failure


def run(arguments: Namespace) -> int:
    composer = Composer(arguments.config_dir, arguments.config_name)
    if arguments.info:
        composer.print_info(arguments.info, arguments.overrides)
        return 0
    plan = Planner(composer, arguments.overrides, arguments.multirun).plan()
    if arguments.cfg:
        _print_configs(plan, arguments.package)
        return 0
    return launch(plan, arguments.command_line)


def launch(
    plan: Plan, command_line: str, epilogue: Callable[[list[Row]], None] = lambda rows: None, with_advice: bool = True
) -> int:
    """Runs a plan and prints its results. `epilogue` prints more below them."""
    store, messages = Store(plan.options["output_dir"]), make_console(sys.stderr)
    for warning in plan.warnings:
        say(messages, f"warning: {warning}", "yellow")
    if plan.options["dry_run"]:
        local.save_experiments(store, plan)
        rows = [planned_row(e, name, None, n) for n, e in enumerate(plan.experiments) for name in e.benchmarks]
        print_plan(make_console(sys.stdout), rows)
        planned = units.counted(len(plan.experiments), "experiment")
        say(
            messages,
            f"{planned}; nothing ran. To run one: bench-runner reproduce SIGNATURE{store_option(store)}",
        )
        return 0
    with Progress(sys.stderr, store) as progress:
        outcome = local.run_plan(store, plan, command_line, progress)
    return _conclude(store, outcome, epilogue, with_advice)


def resume(arguments: Namespace) -> int:
    store = Store(arguments.output_dir)
    sweep = store.find_sweep(arguments.reference)
    with Progress(sys.stderr, store) as progress:
        outcome = local.resume(store, sweep, arguments.retry, progress)
    return _conclude(store, outcome, lambda rows: None)


def cancel(arguments: Namespace) -> int:
    store = Store(arguments.output_dir)
    sweep = store.find_sweep(arguments.reference)
    state = "was cancelled" if local.cancel(sweep) else "is not running"
    print(f"Sweep {sweep.id} {state}: {describe_counts(sweep_rows(store, sweep))}.")
    return 0


def _conclude(
    store: Store, outcome: local.Outcome, epilogue: Callable[[list[Row]], None], with_advice: bool = True
) -> int:
    sweep, messages = outcome.sweep, make_console(sys.stderr)
    is_collected = refresh_parquet(store)  # first, in case the terminal is gone
    rows = sweep_rows(store, sweep)
    say(messages)
    print_results(make_console(sys.stdout), rows, store)
    epilogue(rows)
    if with_advice:
        print_advice(make_console(sys.stdout), rows, store)
    sys.stdout.flush()
    warn_of_damage(store)
    if outcome.stopped_by:
        say(messages, outcome.stopped_by, "red")
    saved = f" Results: {shlex.quote(short_path(store.results_path))}" if is_collected else ""
    say(messages, f"Sweep {sweep.id}: {describe_counts(rows)}.{saved}")
    if any(row["status"] == Status.CANCELLED for row in rows):
        say(messages, f"To run the rest: bench-runner resume {sweep.id}{store_option(store)}")
    strict = sweep.experiments[0].config["strict"]
    return int(bool(outcome.stopped_by) or not is_collected or any(is_failure(r["status"], strict) for r in rows))


def _print_configs(plan: Plan, package: str | None) -> None:
    documents = []
    for experiment in plan.experiments:
        if package and not tree.has(experiment.config, package):
            raise UsageError(f"The config has no section {package}.")
        shown = tree.get(experiment.config, package) if package else experiment.config
        text = yaml.safe_dump(shown, sort_keys=False, allow_unicode=True)
        documents.append(f"# signature {experiment.signature}\n{text}")
    print("---\n".join(documents), end="")
