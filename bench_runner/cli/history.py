"""The `history` command."""

import shlex
import sys
from argparse import Namespace

from bench_runner.cli.upkeep import warn_of_damage
from bench_runner.comparing.history import history_of
from bench_runner.comparing.versions import HISTORY_KEYS
from bench_runner.report import exports
from bench_runner.report.console import make_console, say
from bench_runner.report.history import print_history, write_history
from bench_runner.report.text import short_path
from bench_runner.store.selection import name_and_file, reading
from bench_runner.store.store import Store


def run(arguments: Namespace) -> int:
    store = Store(arguments.output_dir)
    name, file = name_and_file(arguments.references, arguments.source)
    with reading(file):
        lines = history_of(store, name, file)
        if arguments.out:
            from bench_runner.report.html.history_page import write_history_page

            path = arguments.out.expanduser()
            write_history_page(lines, path)
            say(make_console(sys.stderr), f"Chart: {shlex.quote(short_path(path))}")
        if arguments.format == "table":
            print_history(make_console(sys.stdout), lines)
        elif arguments.format == "markdown":
            write_history(sys.stdout, lines)
        else:
            write = exports.write_csv_lines if arguments.format == "csv" else exports.write_json_lines
            write(sys.stdout, HISTORY_KEYS, ([line[key] for key in HISTORY_KEYS] for line in lines))
    warn_of_damage(store)
    return 0
