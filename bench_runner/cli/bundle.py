"""The `bundle` command."""

import json
import sys
from argparse import Namespace

from bench_runner.cli.upkeep import warn_of_damage
from bench_runner.core.errors import UsageError
from bench_runner.report.bundle import bundle_as_json, print_bundle
from bench_runner.report.console import make_console
from bench_runner.run.bundles.packing import write_bundle
from bench_runner.store.store import Store


def run(arguments: Namespace) -> int:
    if arguments.reference is None:
        raise UsageError("Name a signature or a sweep to bundle. `bench-runner list` shows the sweeps.")
    store = Store(arguments.output_dir)
    path = arguments.out.expanduser()
    manifest = write_bundle(store, arguments.reference, path)
    if arguments.format == "json":
        print(json.dumps(bundle_as_json(manifest, path), indent=1))
    else:
        print_bundle(make_console(sys.stdout), manifest, path)
    warn_of_damage(store)
    return 0
