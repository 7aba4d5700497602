"""The commands that present results: `show` and `report`."""

import shlex
import sys
from argparse import Namespace
from dataclasses import replace

from bench_runner.cli.browse import describe_progress
from bench_runner.cli.upkeep import refresh_parquet, warn_of_damage
from bench_runner.core.errors import UsageError
from bench_runner.report import exports
from bench_runner.report.console import make_console, print_table, say
from bench_runner.report.fields import column_field
from bench_runner.report.profiles import print_profiles
from bench_runner.report.recommendation import print_advice
from bench_runner.report.terminal import print_results
from bench_runner.report.text import describe_counts, reproduce_command, short_path
from bench_runner.store.selection import Selection, check_key, name_and_file, reading, select, select_from_file
from bench_runner.store.store import Store


def _listed(values: list[str]) -> list[str]:
    return [name.strip() for value in values for name in value.split(",") if name.strip()]


def show(arguments: Namespace) -> int:
    store, whole = _selected(arguments, with_samples=arguments.format == "metrics")
    with reading(whole.file):
        _show(store, whole, arguments)
    sys.stdout.flush()
    if whole.file is None:
        refresh_parquet(store)
    warn_of_damage(store)
    return 0


def _selected(arguments: Namespace, with_samples: bool) -> tuple[Store, Selection]:
    name, file = name_and_file(arguments.references, arguments.source)
    store = Store(arguments.output_dir, file)
    return store, select_from_file(file, name, with_samples) if file else select(store, name, arguments.all)


def _show(store: Store, whole: Selection, arguments: Namespace) -> None:
    columns = _listed(arguments.columns)
    for name in columns:
        check_key(name, whole.rows)
    chosen = whole.where(arguments.where).sorted_by(_listed(arguments.sort))
    chosen = replace(chosen, entries=chosen.entries[: arguments.limit])
    if arguments.format == "metrics":
        if columns:
            raise UsageError("--format metrics has columns of its own. Drop --columns.")
        exports.write_metrics(chosen.entries, sys.stdout)
    elif arguments.format != "table":
        exports.WRITERS[arguments.format](chosen.rows, sys.stdout, columns)
    else:
        _print(store, whole, chosen, columns)


def _print(store: Store, whole: Selection, chosen: Selection, columns: list[str]) -> None:
    console, rows, is_part = make_console(sys.stdout), chosen.rows, len(chosen.entries) < len(whole.entries)
    if columns:
        print_table(console, [column_field(name, rows) for name in columns], rows, may_drop=False)
    else:
        print_results(console, rows, store, with_history=bool(whole.signature), with_memory=True)
        print_profiles(console, rows[::-1] if whole.signature else rows)
        if (whole.sweep or (whole.file and len({row["sweep_id"] for row in rows}) == 1)) and not is_part:
            print_advice(console, rows, store)
    counts = describe_counts(whole.rows) + (f"; {len(rows):,} shown" if is_part else "")
    if whole.sweep:
        say(console, f"Sweep {whole.sweep.id}: {describe_progress(whole.sweep, whole.rows, whole.activity)}; {counts}.")
    elif whole.signature:
        say(console, f"{whole.signature}: {counts}. To run it: {reproduce_command(whole.signature, store)}")
    else:
        say(console, f"{whole.title}: {counts}.")


def report(arguments: Namespace) -> int:
    from bench_runner.report.html.page import write_report

    store, whole = _selected(arguments, with_samples=True)
    chosen, path = whole.where(arguments.where), arguments.out.expanduser()
    if not chosen.entries:
        raise UsageError(f"{chosen.title} has no {'matching rows' if arguments.where else 'results yet'} to report.")
    with reading(chosen.file):
        write_report(store, chosen, path)
    warn_of_damage(store)
    say(
        make_console(sys.stdout),
        f"{chosen.title}: {describe_counts(chosen.rows)}. Report: {shlex.quote(short_path(path))}",
    )
    return 0
