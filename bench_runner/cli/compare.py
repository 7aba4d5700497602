"""The `compare` command."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

from bench_runner.cli import attach
from bench_runner.cli.upkeep import refresh_comparisons, warn_of_damage
from bench_runner.comparing.compare import LiveComparison, budget_for, compare_as_stored
from bench_runner.comparing.comparison import Comparison, Gate
from bench_runner.comparing.sides import CompareOptions, Party
from bench_runner.config.compose.composer import Composer
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree
from bench_runner.devices.spec import kind_of
from bench_runner.report.comment import write_comment
from bench_runner.report.comparisons import print_comparisons, print_gate
from bench_runner.report.console import make_console, say
from bench_runner.report.progress import Progress
from bench_runner.store.store import Store

_EXIT_CODES = {"passed": 0, "failed": 1, "undecided": 3}


def terms_of(arguments: Namespace, budget_s: float) -> CompareOptions:
    overrides = [line for line in arguments.overrides if not line.lstrip("+").startswith("output_dir=")]
    return CompareOptions(overrides, arguments.trust, arguments.import_from, arguments.carry, budget_s)


def run(arguments: Namespace) -> int:
    store, names = Store(arguments.output_dir), arguments.references
    if len(names) < (1 if arguments.live else 2):
        raise UsageError("Name A and B: two signatures, runs, sweeps or parquet files.")
    parties = [
        Party(names[0], arguments.a_device, arguments.a_checkout, arguments.a_python, arguments.a_ref),
        Party(names[-1], arguments.b_device, arguments.b_checkout, arguments.b_python, arguments.b_ref),
    ]
    is_strict = arguments.fail_above is not None if arguments.require_verdict is None else arguments.require_verdict
    gate = Gate(arguments.fail_above, is_strict)
    terms = terms_of(arguments, budget_for(gate))
    if not arguments.live:
        comparisons = compare_as_stored(store, parties, terms, arguments.drift)
        warn_of_damage(store)
        if gate.limit is not None and gate.limit <= arguments.drift and gate.outcome(comparisons) == "undecided":
            raise UsageError(
                f"Stored times may differ by {arguments.drift:.0%} by chance, so they cannot rule out "
                f"{gate.limit * 100:g}%. Add --live, a smaller --drift for a quiet machine, or --no-require-verdict."
            )
        drift = (
            f"Stored runs were not paired, so the intervals allow {arguments.drift:.0%} of drift. --live needs none."
        )
        return _conclude(comparisons, arguments.format, gate, drift)
    planned = LiveComparison.plan(store, parties, terms, Composer(arguments.config_dir))
    warn_of_damage(store)

    def job_for(granted: str | None) -> Callable[[], int]:
        return partial(
            run_in_job, str(store.root), vars(planned), granted, arguments.format, gate.limit, gate.is_strict
        )

    if planned.runs_here:
        return job_for(None)()
    outcome = planned.submit(store, arguments.command_line, Progress(sys.stderr, store), job_for)
    return attach.see_command_through(store, outcome)


def run_in_job(
    root: str, planned: Tree, granted: str | None, form: str, fail_above: float | None, is_strict: bool = False
) -> int:
    """Queued jobs have pickled its name and arguments."""
    store, kind = Store(root), kind_of(granted) if granted else None
    try:
        comparisons = LiveComparison(**planned).run(store, Progress(sys.stderr, store), fail_above, kind)
    finally:
        refresh_comparisons(store)
    return _conclude(comparisons, form, Gate(fail_above, is_strict))


def _measure(planned: SimpleNamespace, arguments: Namespace, granted: str) -> int:
    """What the jobs that format 1's release queued have pickled."""
    plain = {"pairs": planned.pairs, "pythons": planned.pythons}
    return run_in_job(str(planned.store.root), plain, granted, arguments.format, arguments.fail_above)


def _conclude(comparisons: list[Comparison], form: str, gate: Gate, footnote: str | None = None) -> int:
    console = make_console(sys.stdout if form == "table" else sys.stderr)
    if form == "json":
        print(json.dumps([comparison.as_line(gate.limit) for comparison in comparisons], indent=1))
    elif form == "markdown":
        write_comment(sys.stdout, comparisons, gate, footnote)
    else:
        print_comparisons(console, comparisons)
    if footnote:
        say(console, footnote, "dim")
    if gate.is_set:
        print_gate(console, comparisons, gate)
    return _EXIT_CODES[gate.outcome(comparisons)]
