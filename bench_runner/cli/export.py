"""The `export` and `check` commands."""

import json
import sys
from argparse import Namespace
from pathlib import Path

from bench_runner.core.errors import UsageError
from bench_runner.exporting.check import check
from bench_runner.exporting.export import ExportOptions, export, row_to_export
from bench_runner.report import claims
from bench_runner.report.console import make_console
from bench_runner.report.progress import Progress
from bench_runner.store.store import Store


def run(arguments: Namespace) -> int:
    store = Store(arguments.output_dir)
    row = row_to_export(store, arguments.reference, arguments.benchmark)
    options = ExportOptions(arguments.untrained, arguments.keep_samples)
    with Progress(sys.stderr, store) as progress:
        record = export(store, row, arguments.out, arguments.overrides, progress, claims.page, options)
    if arguments.format == "json":
        print(json.dumps(claims.export_as_json(record, arguments.out), indent=1))
    else:
        claims.print_export(make_console(sys.stdout), record, arguments.out)
    return 0


def run_check(arguments: Namespace) -> int:
    if arguments.reference is None:
        raise UsageError("Name the folder that `bench-runner export` wrote.")
    with Progress(sys.stderr, Store(arguments.output_dir)) as progress:
        checked = check(Path(arguments.reference), arguments.overrides, progress)
    if arguments.format == "json":
        print(json.dumps(claims.check_as_json(checked), indent=1))
    else:
        claims.print_check(make_console(sys.stdout), checked)
    if checked.problem:
        return 1
    return 3 if checked.is_unsure else 0
