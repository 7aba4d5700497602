"""The commands that present results: `show` and `report`."""

import shlex
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from bench_runner.cli.browse import describe_progress
from bench_runner.cli.upkeep import refresh_parquet, warn_of_damage
from bench_runner.core.errors import UsageError
from bench_runner.report import exports
from bench_runner.report.console import make_console, print_table, say
from bench_runner.report.fields import column_field
from bench_runner.report.paper.formats import FORMATS, table_text
from bench_runner.report.paper.plain_text import print_paper_table
from bench_runner.report.paper.table import make_table
from bench_runner.report.profiles import print_profiles
from bench_runner.report.recommendation import print_advice
from bench_runner.report.terminal import print_results
from bench_runner.report.text import describe_counts, reproduce_command, short_path, split_at_commas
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
    is_figure = _asks_for_figure(arguments)
    store, whole = _select(arguments, with_samples=not is_figure)
    chosen = whole.where(arguments.where)
    if not chosen.entries:
        missing = "matching rows" if arguments.where else "results yet"
        raise UsageError(f"{chosen.title} has no {missing} to report.")
    with reading(chosen.file):
        written = _write_figure(chosen, arguments) if is_figure else _write_page(store, chosen, arguments)
    warn_of_damage(store)
    say(make_console(sys.stdout), f"{chosen.title}: {describe_counts(chosen.rows)}. {written}")
    return 0


def _asks_for_figure(arguments: Namespace) -> bool:
    names_image = arguments.out is not None and arguments.out.suffix.lower() in (".pdf", ".svg", ".png")
    is_figure = bool(names_image or arguments.x or arguments.y or arguments.by)
    if is_figure and not (arguments.x and arguments.y):
        raise UsageError("A figure needs both --x and --y, as in --x batch_size --y throughput --out figure.pdf.")
    return is_figure


def _write_page(store: Store, chosen: Selection, arguments: Namespace) -> str:
    from bench_runner.report.html.page import write_report

    path = (arguments.out or Path("report.html")).expanduser()
    write_report(store, chosen, path)
    return f"Report: {shlex.quote(short_path(path))}"


def _write_figure(chosen: Selection, arguments: Namespace) -> str:
    from bench_runner.report.paper.figure import write_figure  # matplotlib takes a while to import
    from bench_runner.report.paper.plot import make_plot

    path = (arguments.out or Path("figure.pdf")).expanduser()
    write_figure(make_plot(chosen.rows, arguments.x, arguments.y, arguments.by), path)
    return f"Figure: {shlex.quote(short_path(path))}"


def _select(arguments: Namespace, with_samples: bool) -> tuple[Store, Selection]:
    """The store, and all rows of the sweep, signature or file that the command names."""
    name, file = name_and_file(arguments.references, arguments.source)
    store = Store(arguments.output_dir, file)
    if file:
        return store, select_from_file(file, name, with_samples)
    return store, select(store, name, everything=arguments.all)


def _show(store: Store, whole: Selection, arguments: Namespace) -> None:
    columns = split_at_commas(arguments.columns)
    for name in columns:
        check_key(name, whole.rows)
    chosen = whole.where(arguments.where).sorted_by(split_at_commas(arguments.sort))
    chosen = replace(chosen, entries=chosen.entries[: arguments.limit])
    if arguments.format in FORMATS or arguments.pivot:
        _print_paper_table(chosen, columns, arguments)
    elif arguments.format == "metrics":
        if columns:
            raise UsageError("--format metrics has columns of its own. Drop --columns.")
        exports.write_metrics(chosen.entries, sys.stdout)
    elif arguments.format == "table":
        _print_tables(store, whole, chosen, columns)
    else:
        exports.WRITERS[arguments.format](chosen.rows, sys.stdout, columns)


def _print_paper_table(chosen: Selection, columns: list[str], arguments: Namespace) -> None:
    if arguments.format not in (*FORMATS, "table"):
        raise UsageError(
            f"--format {arguments.format} has a line for each row. Drop --pivot, or take latex or markdown."
        )
    table = make_table(chosen.rows, columns, arguments.pivot, keeps_order=bool(arguments.sort))
    if arguments.format == "table":
        print_paper_table(make_console(sys.stdout), table)
    else:
        sys.stdout.write(table_text(table, arguments.format))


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
