"""The commands that present results: `show` and `report`."""

import shlex
import sys
from argparse import Namespace
from dataclasses import replace

from rich.console import Console

from bench_runner.cli.browse import describe_progress
from bench_runner.cli.upkeep import refresh_parquet, warn_of_damage
from bench_runner.core.errors import UsageError
from bench_runner.report import exports
from bench_runner.report.console import make_console, print_table, say
from bench_runner.report.fields import column_field
from bench_runner.report.paper.formats import FORMATS, table_text
from bench_runner.report.paper.table import make_table
from bench_runner.report.profiles import print_profiles
from bench_runner.report.recommendation import print_advice
from bench_runner.report.terminal import print_results
from bench_runner.report.text import describe_counts, reproduce_command, short_path
from bench_runner.store.conditions import check_key
from bench_runner.store.selection import Selection, name_and_file, reading, select, select_from_file
from bench_runner.store.store import Store


def show(arguments: Namespace) -> int:
    store, whole = _select(arguments, with_samples=arguments.format == "metrics")
    with reading(whole.file):
        _show(store, whole, arguments)
    sys.stdout.flush()  # The table is not to wait for the parquet files.
    if whole.file is None:
        refresh_parquet(store)
    warn_of_damage(store)
    return 0


def report(arguments: Namespace) -> int:
    from bench_runner.report.html.page import write_report

    store, whole = _select(arguments, with_samples=True)
    chosen = whole.where(arguments.where)
    if not chosen.entries:
        missing = "matching rows" if arguments.where else "results yet"
        raise UsageError(f"{chosen.title} has no {missing} to report.")
    path = arguments.out.expanduser()
    with reading(chosen.file):
        write_report(store, chosen, path)
    warn_of_damage(store)
    summary = f"{chosen.title}: {describe_counts(chosen.rows)}. Report: {shlex.quote(short_path(path))}"
    say(make_console(sys.stdout), summary)
    return 0


def _select(arguments: Namespace, with_samples: bool) -> tuple[Store, Selection]:
    """The store, and all rows of the sweep, signature or file that the command names."""
    name, file = name_and_file(arguments.references, arguments.source)
    store = Store(arguments.output_dir, file)
    if file:
        return store, select_from_file(file, name, with_samples)
    return store, select(store, name, everything=arguments.all)


def _split_at_commas(values: list[str]) -> list[str]:
    return [name.strip() for value in values for name in value.split(",") if name.strip()]


def _show(store: Store, whole: Selection, arguments: Namespace) -> None:
    columns = _split_at_commas(arguments.columns)
    for name in columns:
        check_key(name, whole.rows)
    chosen = whole.where(arguments.where).sorted_by(_split_at_commas(arguments.sort))
    chosen = replace(chosen, entries=chosen.entries[: arguments.limit])
    if arguments.format == "metrics":
        if columns:
            raise UsageError("--format metrics has columns of its own. Drop --columns.")
        exports.write_metrics(chosen.entries, sys.stdout)
    elif arguments.format in FORMATS:
        table = make_table(chosen.rows, columns, keeps_order=bool(arguments.sort))
        sys.stdout.write(table_text(table, arguments.format))
    elif arguments.format == "table":
        _print_tables(store, whole, chosen, columns)
    else:
        exports.WRITERS[arguments.format](chosen.rows, sys.stdout, columns)


def _print_tables(store: Store, whole: Selection, chosen: Selection, columns: list[str]) -> None:
    console = make_console(sys.stdout)
    rows = chosen.rows
    is_filtered = len(chosen.entries) < len(whole.entries)
    if columns:
        print_table(console, [column_field(name, rows) for name in columns], rows, may_drop=False)
    else:
        print_results(console, rows, store, with_history=bool(whole.signature), with_memory=True)
        print_profiles(console, rows[::-1] if whole.signature else rows)  # A signature's latest run comes first.
        if _is_one_sweep(whole) and not is_filtered:
            print_advice(console, rows, store)
    counts = describe_counts(whole.rows)
    if is_filtered:
        counts += f"; {len(rows):,} shown"
    _print_last_line(console, store, whole, counts)


def _is_one_sweep(selection: Selection) -> bool:
    if selection.file:
        return len({row["sweep_id"] for row in selection.rows}) == 1
    return selection.sweep is not None


def _print_last_line(console: Console, store: Store, whole: Selection, counts: str) -> None:
    if whole.sweep:
        say(console, f"Sweep {whole.sweep.id}: {describe_progress(whole.sweep, whole.rows, whole.activity)}; {counts}.")
    elif whole.signature:
        say(console, f"{whole.signature}: {counts}. To run it: {reproduce_command(whole.signature, store)}")
    else:
        say(console, f"{whole.title}: {counts}.")
