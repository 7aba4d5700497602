"""The `import` command."""

import json
import sys
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from bench_runner.cli.upkeep import refresh_comparisons, refresh_parquet, warn_of_damage
from bench_runner.core import units
from bench_runner.core.errors import UsageError
from bench_runner.report.console import make_console, say
from bench_runner.report.text import store_option
from bench_runner.store.importing import import_file
from bench_runner.store.merging import Merged
from bench_runner.store.store import Store


def run(arguments: Namespace) -> int:
    if arguments.reference is None:
        raise UsageError("Name the file: bench-runner import theirs/results.parquet")
    store = Store(arguments.output_dir)
    merged = import_file(store, Path(arguments.reference))
    is_written = True
    if store.sweeps_dir.exists():  # An empty file leaves no store.
        is_written = refresh_parquet(store)
    refresh_comparisons(store)
    if arguments.format == "json":
        print(json.dumps(asdict(merged), indent=1))
    else:
        _print_summary(store, merged)
    warn_of_damage(store)
    return 0 if is_written else 1


def _print_summary(store: Store, merged: Merged) -> None:
    added = f"{units.counted(merged.rows, 'row')} of {units.counted(len(merged.sweeps), 'sweep')}"
    if merged.comparisons:
        added += f" and {units.counted(merged.comparisons, 'comparison')}"
    summary = f"Imported {added}."
    if merged.known_rows:
        summary += f" The store had {merged.known_rows:,} already."
    console = make_console(sys.stdout)
    say(console, summary)
    if merged.sweeps:
        say(console, f"To see the last: bench-runner show {merged.sweeps[-1]}{store_option(store)}")
