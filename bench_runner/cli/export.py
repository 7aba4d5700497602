"""The `export` and `check` commands."""

import json
import sys
from argparse import Namespace
from pathlib import Path

from bench_runner.core.errors import UsageError
from bench_runner.exporting.check import check
from bench_runner.exporting.combined import exports_in
from bench_runner.exporting.effort import Effort
from bench_runner.exporting.export import ExportOptions, export_row, row_to_export
from bench_runner.report import claims, export_page
from bench_runner.report.console import make_console
from bench_runner.report.progress import Progress
from bench_runner.store.store import Store


def run(arguments: Namespace) -> int:
    """Runs `export`."""
    store = Store(arguments.output_dir)
    row = row_to_export(store, arguments.reference, arguments.benchmark)
    effort = Effort.from_overrides(arguments.overrides, "export")
    options = ExportOptions(may_be_untrained=arguments.untrained, keeps_samples=arguments.keep_samples, effort=effort)
    with Progress(sys.stderr, store) as progress:
        record = export_row(store, row, arguments.out, options, listener=progress, page=export_page.page)
    if arguments.format == "json":
        print(json.dumps(claims.export_as_json(record, arguments.out), indent=1))
    else:
        claims.print_export(make_console(sys.stdout), record, arguments.out)
    return 0


def run_check(arguments: Namespace) -> int:
    """Runs `check`. It exits with 1 if the claim fails, and with 3 if the noise leaves that open."""
    if arguments.reference is None:
        raise UsageError("Name the folder that `bench-runner export` wrote.")
    with Progress(sys.stderr, Store(arguments.output_dir)) as progress:
        folders = exports_in(Path(arguments.reference).expanduser())
        checks = {folder.name: check(folder, arguments.overrides, progress) for folder in folders}
    if arguments.format == "json":
        print(json.dumps(claims.checks_as_json(checks), indent=1))
    else:
        for checked in checks.values():
            claims.print_check(make_console(sys.stdout), checked)
    if any(checked.problem for checked in checks.values()):
        return 1
    if any(checked.is_unsure for checked in checks.values()):
        return 3
    return 0
