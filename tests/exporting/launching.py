"""Runs a script as its user would, with or without an export's run.py."""

import os
import subprocess
import sys

from bench_runner.portable.script_report import PREFIX


def python(*words, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, input="typed", capture_output=True, text=True, env=environment, timeout=100)


def our_lines(done):
    return [line for line in done.stderr.splitlines() if line.startswith(PREFIX)]
