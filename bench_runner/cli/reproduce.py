"""The `reproduce` command."""

import sys
from argparse import Namespace

from bench_runner.cli.sweep import launch
from bench_runner.cli.upkeep import warn_of_damage
from bench_runner.config.compose.composer import Composer
from bench_runner.config.planning.planner import Planner
from bench_runner.core.row import Row
from bench_runner.report.console import make_console
from bench_runner.report.reproduction import print_reproduction
from bench_runner.run.reproduce import find_originals, plan_replay
from bench_runner.store.store import Store


def run(arguments: Namespace) -> int:
    store = Store(arguments.output_dir)
    originals = find_originals(store, arguments.reference, arguments.source, arguments.trust)
    warn_of_damage(store)
    planner = Planner(Composer(arguments.config_dir), arguments.overrides, arguments.multirun)
    plan = plan_replay(planner, originals, arguments.snapshot)

    def print_beside_originals(rows: list[Row]) -> None:
        pairs = [
            (old, new)
            for new in rows
            for old in originals[plan.origins[new["position"]]].rows
            if old["benchmark"] == new["benchmark"] and old["run_id"] and new["run_id"]
        ]
        print_reproduction(make_console(sys.stdout), pairs)

    return launch(plan, arguments.command_line, epilogue=print_beside_originals)
