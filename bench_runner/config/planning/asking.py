"""Calls functions that need torch in another process, so that planning never imports it."""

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


def ask(module: str, function: str, subject: str, *arguments: Any) -> Any:
    """Calls a function of any module of `models/`. If that fails, the UsageError's message starts with `subject`."""
    return _ask(f"models.{module}", function, subject, *arguments)


def ask_benchmarks(module: str, function: str, subject: str, *arguments: Any) -> Any:
    """Likewise for a module of `benchmarks/`."""
    return _ask(f"benchmarks.{module}", function, subject, *arguments)


@cache
def _ask(module: str, function: str, subject: str, *arguments: Any) -> Any:
    code = (
        f"import json, sys; sys.path += {sys.path!r}; from bench_runner.{module} import {function}; "
        f"print(); print(json.dumps({function}(*{arguments!r})))"
    )
    process = subprocess.run([sys.executable, "-Pc", code], capture_output=True, text=True, check=False)
    if process.returncode:
        lines = process.stderr.strip().splitlines() or [f"exit code {process.returncode}"]
        reason = re.sub(r"^[a-z_.]*(Value|Usage)Error: ", "", lines[-1])
        raise UsageError(f"{subject}: {reason}")
    return json.loads(process.stdout.splitlines()[-1])
