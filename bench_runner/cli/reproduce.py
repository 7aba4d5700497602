"""The `reproduce` command."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout

from bench_runner.cli.sweep import launch
from bench_runner.cli.upkeep import warn_of_damage
from bench_runner.config.compose.composer import Composer
from bench_runner.config.planning.planner import Planner
from bench_runner.core.row import Row
from bench_runner.report.console import make_console
from bench_runner.report.reproduction import print_reproduction, reproduction_as_json
from bench_runner.run.reproduce import beside_originals, find_replay, plan_replay
from bench_runner.store.store import Store


def run(arguments: Namespace) -> int:
    store = Store(arguments.output_dir)
    replay = find_replay(store, arguments.reference, arguments.overrides, arguments.source, arguments.trust)
    warn_of_damage(store)
    planner = Planner(Composer(arguments.config_dir), replay.overrides, arguments.multirun)
    plan = plan_replay(planner, replay, arguments.snapshot)

    def print_beside_originals(rows: list[Row]) -> None:
        pairs = beside_originals(replay, plan, rows)
        print_reproduction(make_console(sys.stdout), pairs, replay.changed_packages, bool(arguments.source))

    if arguments.format == "table":
        return launch(plan, arguments.command_line, epilogue=print_beside_originals)

    rows: list[Row] = []
    with redirect_stdout(sys.stderr):
        code = launch(plan, arguments.command_line, epilogue=rows.extend, with_advice=False)
    print(json.dumps(reproduction_as_json(replay, plan, rows), indent=1))
    return code
