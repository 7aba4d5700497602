"""Asks a library that needs torch about one of its models, in a process of its own."""

import json
import re
import subprocess
import sys
from functools import cache
from typing import Any

from bench_runner.core import extras
from bench_runner.core.errors import UsageError


def ask_source(source: str, function: str, *arguments: Any) -> Any:
    """Calls a function of `models/sources/<source>/build.py`, whose arguments and result are JSON."""
    extras.require(source, f"model={source}")
    return ask(f"sources.{source}.build", function, f"model={source}", *arguments)


@cache
def ask(module: str, function: str, subject: str, *arguments: Any) -> Any:
    """Likewise for any module of `models/`. An error starts with `subject`."""
    code = (
        f"import json, sys; sys.path += {sys.path!r}; from bench_runner.models.{module} import {function}; "
        f"print(); print(json.dumps({function}(*{arguments!r})))"
    )
    done = subprocess.run([sys.executable, "-Pc", code], capture_output=True, text=True, check=False)
    if done.returncode:
        cause = (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]
        raise UsageError(f"{subject}: {re.sub(r'^[a-z_.]*(Value|Usage)Error: ', '', cause)}")
    return json.loads(done.stdout.splitlines()[-1])
