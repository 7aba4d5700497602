"""What `profile=true` found, for a terminal."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from rich.console import Console

from bench_runner.core import units
from bench_runner.core.row import Row
from bench_runner.report.console import Field, print_table, say
from bench_runner.report.fields import describe_row, figure
from bench_runner.report.text import short_path
from bench_runner.store.differences import varying_keys

_MOST_PROFILES, _BY_TIME, _BY_MEMORY = 8, 6, 2


def print_profiles(console: Console, rows: Sequence[Row]) -> None:
    profiled = [row for row in rows if row["trace"]]
    varying = varying_keys(profiled)
    for row in profiled[:_MOST_PROFILES]:
        say(console, f"Profile of {describe_row(row, varying)}", "bold")
        if row["flops"] is not None:
            least = "At least " if row["flops_partial"] else ""
            missed = f" Not counted: {', '.join(row['uncounted_operators'])}." if row["flops_partial"] else ""
            say(console, f"{least}{units.flop(row['flops'])} a step, at {units.flop(row['flops_per_s'])}/s.{missed}")
        for heading, entries in (("operator", row["top_operators"]), ("module (forward)", row["top_modules"])):
            if entries:
                print_table(console, _fields(heading), _leaders(entries))
        say(console, f"For ui.perfetto.dev: {short_path(row['trace'])}\n", "dim")
    if len(profiled) > _MOST_PROFILES:
        say(console, f"For the other {len(profiled) - _MOST_PROFILES} profiles: bench-runner show SIGNATURE\n")


def _fields(heading: str) -> list[Field]:
    return [
        Field(heading, itemgetter("name"), is_number=False),
        figure("calls", "calls", "{:g}".format),
        figure("own time", "time_s", units.seconds),
        figure("share", "share", "{:.0%}".format),
        figure("allocated", "allocated_bytes", units.size),
    ]


def _leaders(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    hungriest = sorted(entries, key=itemgetter("allocated_bytes"), reverse=True)[:_BY_MEMORY]
    return [entry for place, entry in enumerate(entries) if place < _BY_TIME or entry in hungriest]
