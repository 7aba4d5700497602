"""The `doctor` command."""

import sys
from argparse import Namespace

from bench_runner.cli.checkup import Finding, check_up
from bench_runner.report.console import make_console, say
from bench_runner.store.store import Store


def run(arguments: Namespace) -> int:
    """Prints each finding as it is made. Exits 1 if no sweep could run here."""
    console = make_console(sys.stdout)
    exit_code = 0
    for finding in check_up(Store(arguments.output_dir).root, _note):
        say(console, f"{finding.topic:<16}{finding.text}", _style(finding))
        if finding.fix:
            say(console, f"{'':<16}-> {finding.fix}")
        if finding.is_fatal:
            exit_code = 1
    return exit_code


def _note(text: str) -> None:
    say(make_console(sys.stderr), text)


def _style(finding: Finding) -> str:
    if finding.is_fatal:
        return "red"
    if finding.fix:
        return "yellow"
    return ""
