"""The `compare` command."""

import json
import sys
from argparse import Namespace
from functools import partial

from bench_runner.cli import attach
from bench_runner.cli.browse import warn_of_damage
from bench_runner.errors import UsageError
from bench_runner.experiment.composer import Composer
from bench_runner.experiment.experiment import Experiment
from bench_runner.launch import sweeps
from bench_runner.launch.comparing import LiveComparison, Party, compare_as_stored
from bench_runner.launch.slurm.packing import granted_device
from bench_runner.launch.slurm.submit import check_cluster
from bench_runner.report.comparisons import as_json, print_comparisons, print_gate
from bench_runner.report.progress import Progress
from bench_runner.report.terminal import make_console, say
from bench_runner.results.comparison import Comparison
from bench_runner.results.store import Store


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
    if not any(map(sweeps.is_on_slurm, planned.configs)):
        return _measure(planned, arguments, None)
    check_cluster(store)
    experiments = [Experiment(row["signature"], row["config"]) for row in planned.rows]
    for row, frozen in zip(
        planned.rows, sweeps.freeze(store, experiments, Progress(sys.stderr, store).note), strict=True
    ):
        row["config"] = frozen.config
    configs = sorted(planned.configs, key=lambda config: granted_device(config) == "cpu")  # a GPU if any row needs one
    command = partial(_measure, planned, arguments, granted_device(configs[0]))
    return attach.run_as_job(store, configs, arguments.command_line, lambda sweep: command)


def _measure(planned: LiveComparison, arguments: Namespace, granted: str | None) -> int:
    return _conclude(planned.run(Progress(sys.stderr, planned.store), granted), arguments)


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
