"""The `bisect` command."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial

from bench_runner.cli import attach
from bench_runner.cli.compare import terms_of
from bench_runner.cli.upkeep import refresh_comparisons, warn_of_damage
from bench_runner.comparing.bisect import bisect, plan_bisect
from bench_runner.comparing.compare import LiveComparison
from bench_runner.comparing.sides import GATE_BUDGET_S
from bench_runner.config.compose.composer import Composer
from bench_runner.core.tree import Tree
from bench_runner.devices.spec import kind_of
from bench_runner.report.bisection import print_bisection
from bench_runner.report.console import make_console
from bench_runner.report.progress import Progress
from bench_runner.store.store import Store


def run(arguments: Namespace) -> int:
    store, terms = Store(arguments.output_dir), terms_of(arguments, GATE_BUDGET_S)
    planned = plan_bisect(store, arguments.references, arguments.benchmark, terms, Composer(arguments.config_dir))
    warn_of_damage(store)

    def job_for(granted: str | None) -> Callable[[], int]:
        return partial(run_in_job, str(store.root), vars(planned), granted, arguments.by, arguments.format)

    if planned.runs_here:
        return job_for(None)()
    outcome = planned.submit(store, arguments.command_line, Progress(sys.stderr, store), job_for)
    return attach.see_command_through(store, outcome)


def run_in_job(root: str, planned: Tree, granted: str | None, by: str | None, form: str) -> int:
    """Queued jobs have pickled its name and arguments."""
    store = Store(root)
    try:
        result = bisect(
            store, LiveComparison(**planned), by, Progress(sys.stderr, store), kind_of(granted) if granted else None
        )
    finally:
        refresh_comparisons(store)
    if form == "json":
        print(json.dumps(result.as_json(), indent=1))
    else:
        print_bisection(make_console(sys.stdout), result)
    return 0 if result.is_answer else 1
