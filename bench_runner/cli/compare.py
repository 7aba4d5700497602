"""The `compare` command."""

import json
import sys
from argparse import Namespace
from dataclasses import asdict
from functools import partial
from types import SimpleNamespace

from bench_runner.analysis.comparison import Comparison
from bench_runner.cli import attach
from bench_runner.cli.upkeep import warn_of_damage
from bench_runner.errors import UsageError
from bench_runner.launch.launcher import JobCommand
from bench_runner.plan.compose.composer import Composer
from bench_runner.report.comparisons import as_json, print_comparisons, print_gate
from bench_runner.report.console import make_console, say
from bench_runner.report.progress import Progress
from bench_runner.specs.devices import kind_of
from bench_runner.store.store import Store
from bench_runner.tree import Tree
from bench_runner.workflows.compare import LiveComparison, Party, compare_as_stored


def run(arguments: Namespace) -> int:
    store, names = Store(arguments.output_dir), arguments.references
    if len(names) < (1 if arguments.live else 2):
        raise UsageError("Name A and B: two signatures, runs, sweeps or parquet files.")
    overrides = [line for line in arguments.overrides if not line.lstrip("+").startswith("output_dir=")]
    parties = [
        Party(names[0], arguments.a_device, arguments.a_checkout, arguments.a_python),
        Party(names[-1], arguments.b_device, arguments.b_checkout, arguments.b_python),
    ]
    if not arguments.live:
        comparisons = compare_as_stored(store, parties, overrides, arguments.drift)
        warn_of_damage(store)
        return _conclude(comparisons, arguments)
    planned = LiveComparison.plan(store, parties, overrides, Composer(arguments.config_dir), arguments.trust)
    warn_of_damage(store)
    progress = Progress(sys.stderr, store)
    if planned.runs_here:
        return _conclude(planned.run(store, progress), arguments)

    def job_for(granted: str) -> JobCommand:
        return partial(run_in_job, str(store.root), asdict(planned), granted, arguments.format, arguments.fail_above)

    return attach.see_command_through(store, planned.submit(store, arguments.command_line, progress, job_for))


def run_in_job(root: str, planned: Tree, granted: str, form: str, fail_above: float | None) -> int:
    """Queued jobs have pickled its name and arguments."""
    store = Store(root)
    comparisons = LiveComparison(**planned).run(store, Progress(sys.stderr, store), kind_of(granted))
    return _conclude(comparisons, Namespace(format=form, fail_above=fail_above, live=True))


def _measure(planned: SimpleNamespace, arguments: Namespace, granted: str) -> int:
    """What the jobs that format 1's release queued have pickled."""
    plain = {"pairs": planned.pairs, "pythons": planned.pythons}
    return run_in_job(str(planned.store.root), plain, granted, arguments.format, arguments.fail_above)


def _conclude(comparisons: list[Comparison], arguments: Namespace) -> int:
    is_json = arguments.format == "json"
    console = make_console(sys.stderr if is_json else sys.stdout)
    if is_json:
        print(json.dumps([as_json(comparison, arguments.fail_above) for comparison in comparisons], indent=1))
    else:
        print_comparisons(console, comparisons)
    if not arguments.live:
        say(
            console,
            f"Stored runs were not paired, so the intervals allow {arguments.drift:.0%} of drift. --live needs none.",
            "dim",
        )
    return 0 if arguments.fail_above is None or print_gate(console, comparisons, arguments.fail_above) else 1
