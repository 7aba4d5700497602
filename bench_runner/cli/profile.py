"""The `profile` command."""

import json
import sys
from argparse import Namespace
from pathlib import Path

from bench_runner.core.errors import BenchError
from bench_runner.profiling.command import profile_script
from bench_runner.profiling.profile import Profile
from bench_runner.report.console import make_console, say
from bench_runner.report.heartbeat import Heartbeat
from bench_runner.report.profiling.publishing import hide_secrets, page_path, profile_as_json, save_page
from bench_runner.report.profiling.summary import print_next_command, print_profile
from bench_runner.scripts.command import ScriptCommand
from bench_runner.store.store import Store


def run(arguments: Namespace) -> int:
    command = ScriptCommand.parse(arguments.script)
    store = Store(arguments.output_dir)
    page = page_path(arguments.out, store)
    with Heartbeat(sys.stderr) as listener:
        profile = hide_secrets(profile_script(command, arguments.seconds, listener), command)
    try:
        save_page(profile, page, store)
    except BenchError:  # A full disk is no reason to lose what was measured.
        _print(profile, None, command, store, arguments.format)
        raise
    _print(profile, page, command, store, arguments.format)
    return 0


def _print(profile: Profile, page: Path | None, command: ScriptCommand, store: Store, output_format: str) -> None:
    if output_format == "json":
        print(json.dumps(profile_as_json(profile, page), indent=1))
        return
    say(make_console(sys.stderr))
    console = make_console(sys.stdout)
    print_profile(console, profile, page)
    print_next_command(console, profile, command, store)
