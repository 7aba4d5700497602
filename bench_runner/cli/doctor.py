"""The `doctor` command."""

import sys
from argparse import Namespace

from bench_runner.cli.checkup import check_up
from bench_runner.report.console import make_console, say
from bench_runner.store.store import Store


def run(arguments: Namespace) -> int:
    console, can_run = make_console(sys.stdout), True
    for finding in check_up(Store(arguments.output_dir).root, lambda text: say(make_console(sys.stderr), text)):
        say(
            console,
            f"{finding.topic:<16}{finding.text}",
            "red" if finding.is_fatal else "yellow" if finding.fix else "",
        )
        if finding.fix:
            say(console, f"{'':<16}-> {finding.fix}")
        can_run = can_run and not finding.is_fatal
    return 0 if can_run else 1
