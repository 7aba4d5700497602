"""The `compare` command."""

import json
import sys
from argparse import Namespace

from bench_runner.cli import attach
from bench_runner.cli.upkeep import refresh_comparisons, warn_of_damage
from bench_runner.comparing.compare import LiveComparison, budget_for, submit_comparison
from bench_runner.comparing.comparison import Comparison, Gate
from bench_runner.comparing.sides import CompareOptions, Side
from bench_runner.comparing.stored import compare_as_stored
from bench_runner.config.compose.composer import Composer
from bench_runner.core.errors import UsageError
from bench_runner.report.comment import write_comment
from bench_runner.report.comparisons import print_comparisons, print_gate
from bench_runner.report.console import make_console, say
from bench_runner.report.progress import Progress
from bench_runner.run.command_job import CommandJob
from bench_runner.store.store import Store

_EXIT_CODES = {"passed": 0, "failed": 1, "undecided": 3}


def options_of(arguments: Namespace, budget_s: float) -> CompareOptions:
    return CompareOptions(
        overrides=[line for line in arguments.overrides if not line.lstrip("+").startswith("output_dir=")],
        is_trusted=arguments.trust,
        import_from=arguments.import_from,
        carried=arguments.carry,
        budget_s=budget_s,
    )


def run(arguments: Namespace) -> int:
    store = Store(arguments.output_dir)
    sides = _sides_of(arguments)
    is_strict = arguments.require_verdict
    if is_strict is None:
        is_strict = arguments.fail_above is not None
    gate = Gate(arguments.fail_above, is_strict)
    options = options_of(arguments, budget_for(gate))
    if not arguments.live:
        comparisons = compare_as_stored(store, sides, options, arguments.drift)
        warn_of_damage(store)
        return _conclude_stored(comparisons, arguments.format, gate, arguments.drift)
    plan = LiveComparison.plan(store, sides, options, Composer(arguments.config_dir))
    warn_of_damage(store)
    progress = Progress(sys.stderr, store)
    if plan.runs_here:
        return _conclude(_measure(store, plan, gate, progress), arguments.format, gate)
    outcome = submit_comparison(
        store, plan, gate, arguments.format, command_line=arguments.command_line, listener=progress
    )
    return attach.see_command_through(store, outcome)


def serve(job: CommandJob, progress: Progress) -> int:
    """Runs the request of `submit_comparison` in its job."""
    arguments = job.request.arguments
    gate = Gate(**arguments["gate"])
    comparisons = _measure(job.store, LiveComparison.from_json(arguments["plan"]), gate, progress)
    job.save_result([comparison.as_line(gate.limit) for comparison in comparisons])
    return _conclude(comparisons, arguments["format"], gate)


def _sides_of(arguments: Namespace) -> list[Side]:
    """A and B. In a live comparison, one name can stand for both."""
    names = arguments.references
    if not names or (len(names) == 1 and not arguments.live):
        raise UsageError("Name A and B: two signatures, runs, sweeps or parquet files.")
    return [
        Side(names[0], arguments.a_device, arguments.a_checkout, arguments.a_python, arguments.a_ref),
        Side(names[-1], arguments.b_device, arguments.b_checkout, arguments.b_python, arguments.b_ref),
    ]


def _measure(store: Store, plan: LiveComparison, gate: Gate, progress: Progress) -> list[Comparison]:
    try:
        return plan.run(store, progress, gate)
    finally:
        refresh_comparisons(store)


def _conclude_stored(comparisons: list[Comparison], output_format: str, gate: Gate, drift: float) -> int:
    if gate.limit is not None and gate.limit <= drift and gate.outcome(comparisons) == "undecided":
        raise UsageError(
            f"Stored times may differ by {drift:.0%} by chance, so they cannot rule out "
            f"{gate.limit * 100:g}%. Add --live, a smaller --drift for a quiet machine, or --no-require-verdict."
        )
    footnote = f"Stored runs were not paired, so the intervals allow {drift:.0%} of drift. --live needs none."
    return _conclude(comparisons, output_format, gate, footnote)


def _conclude(comparisons: list[Comparison], output_format: str, gate: Gate, footnote: str | None = None) -> int:
    """Prints the comparisons, and returns the gate's exit code."""
    console = make_console(sys.stdout if output_format == "table" else sys.stderr)
    if output_format == "json":
        print(json.dumps([comparison.as_line(gate.limit) for comparison in comparisons], indent=1))
    elif output_format == "markdown":
        write_comment(sys.stdout, comparisons, gate, footnote)
    else:
        print_comparisons(console, comparisons)
    if footnote:
        say(console, footnote, "dim")
    if gate.is_set:
        print_gate(console, comparisons, gate)
    return _EXIT_CODES[gate.outcome(comparisons)]
