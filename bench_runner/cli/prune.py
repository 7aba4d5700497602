"""The `prune` command."""

import json
import sys
from argparse import Namespace

from bench_runner.cli.upkeep import refresh_parquet, warn_of_damage
from bench_runner.report.console import make_console, say
from bench_runner.report.pruning import print_pruning
from bench_runner.store.pruning.prune import prune
from bench_runner.store.store import Store


def run(arguments: Namespace) -> int:
    store = Store(arguments.output_dir)
    pruning = prune(store, arguments.older_than, removes=arguments.yes)
    if arguments.format == "json":
        print(json.dumps(pruning.as_json(), indent=1))
    else:
        print_pruning(make_console(sys.stdout), pruning.as_json(), f"{arguments.command_line} --yes")
    sys.stdout.flush()
    if pruning.has_changed_rows:
        refresh_parquet(store)
    warn_of_damage(store)
    for error in pruning.errors:
        say(make_console(sys.stderr), error, "red")
    return int(bool(pruning.errors))
