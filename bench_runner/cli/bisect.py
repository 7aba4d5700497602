"""The `bisect` command."""

import json
import sys
from argparse import Namespace

from bench_runner.cli import attach
from bench_runner.cli.compare import options_of
from bench_runner.cli.upkeep import refresh_comparisons, warn_of_damage
from bench_runner.comparing.bisect import Bisection, bisect, plan_bisect, submit_bisect
from bench_runner.comparing.compare import LiveComparison
from bench_runner.comparing.sides import GATE_BUDGET_S
from bench_runner.config.compose.composer import Composer
from bench_runner.report.bisection import print_bisection
from bench_runner.report.console import make_console
from bench_runner.report.progress import Progress
from bench_runner.run.command_job import CommandJob
from bench_runner.store.store import Store


def run(arguments: Namespace) -> int:
    store = Store(arguments.output_dir)
    options = options_of(arguments, GATE_BUDGET_S)
    plan = plan_bisect(store, arguments.references, arguments.benchmark, options, Composer(arguments.config_dir))
    warn_of_damage(store)
    progress = Progress(sys.stderr, store)
    if plan.runs_here:
        return _conclude(_search(store, plan, arguments.by, progress), arguments.format)
    outcome = submit_bisect(
        store, plan, arguments.by, arguments.format, command_line=arguments.command_line, listener=progress
    )
    return attach.see_command_through(store, outcome)


def serve(job: CommandJob, progress: Progress) -> int:
    """Runs the request of `submit_bisect` in its job."""
    arguments = job.request.arguments
    result = _search(job.store, LiveComparison.from_json(arguments["plan"]), arguments["by"], progress)
    job.save_result(result.as_json())
    return _conclude(result, arguments["format"])


def _search(store: Store, plan: LiveComparison, by: str | None, progress: Progress) -> Bisection:
    try:
        return bisect(store, plan, by, progress)
    finally:
        refresh_comparisons(store)


def _conclude(result: Bisection, output_format: str) -> int:
    """Prints the result, and returns the exit code."""
    if output_format == "json":
        print(json.dumps(result.as_json(), indent=1))
    else:
        print_bisection(make_console(sys.stdout), result)
    return 0 if result.is_answer else 1
