"""Gathers what the benchmarks measure into a table for the manual."""

import os
import platform

import psutil
import pytest
import torch

from bench_runner.devices.cpu import cpu_name

_ROWS = []


@pytest.fixture
def row():
    """Adds a row. The test fails at its end if a target was missed, so that its other rows are still measured."""
    first = len(_ROWS)
    yield lambda what, measured, target="", is_met=None: _ROWS.append((what, measured, target, is_met))
    missed = [f"{what}: {measured}" for what, measured, _, is_met in _ROWS[first:] if is_met is False]
    assert not missed


@pytest.fixture(scope="module")
def on_one_core():
    """Two cores of a virtual machine can differ by more than the 3% at stake."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    yield
    os.sched_setaffinity(0, cores)


def pytest_terminal_summary(terminalreporter):
    if not _ROWS:
        return
    memory = f"{psutil.virtual_memory().total / 2**30:.0f} GiB"
    machine = f"{psutil.cpu_count()} cores of an {cpu_name()}, {memory}, Python {platform.python_version()}"
    lines = ["", f"{machine}, torch {torch.__version__}", "", "| What | Measured | Target | Met |", "|---|---|---|---|"]
    words = {True: "yes", False: "**no**", None: ""}
    lines += [f"| {what} | {measured} | {target} | {words[is_met]} |" for what, measured, target, is_met in _ROWS]
    terminalreporter.write("\n".join(lines) + "\n")
