"""What `profile=true` found, for a terminal."""

from collections.abc import Sequence
from operator import itemgetter

from rich.console import Console

from bench_runner.core import units
from bench_runner.core.columns import Figures
from bench_runner.core.row import Row
from bench_runner.report.console import Field, print_table, say
from bench_runner.report.fields import describe_row, figure
from bench_runner.report.row_files import file_of
from bench_runner.store.differences import varying_keys

_MAX_PROFILES = 8
_LEADERS_BY_TIME = 6
_LEADERS_BY_MEMORY = 2


def print_profiles(console: Console, rows: Sequence[Row]) -> None:
    profiled = [row for row in rows if row["trace"]]
    varying = varying_keys(profiled)
    for row in profiled[:_MAX_PROFILES]:
        say(console, f"Profile of {describe_row(row, varying)}", "bold")
        _print_profile(console, row)
    if len(profiled) > _MAX_PROFILES:
        say(console, f"For the other {len(profiled) - _MAX_PROFILES} profiles: bench-runner show SIGNATURE\n")


def _print_profile(console: Console, row: Row) -> None:
    assert row["trace"] is not None
    if row["flops"] is not None and row["flops_per_s"] is not None:
        flops = f"{units.flop(row['flops'])} a step, at {units.flop(row['flops_per_s'])}/s."
        if row["flops_partial"]:
            flops = f"At least {flops} Not counted: {', '.join(row['uncounted_operators'])}."
        say(console, flops)
    for heading, entries in (("operator", row["top_operators"]), ("module (forward)", row["top_modules"])):
        if entries:
            print_table(console, _fields(heading), _leaders(entries))
    say(console, f"For ui.perfetto.dev: {file_of(row, row['trace'])}\n", "dim")


def _fields(heading: str) -> list[Field[Figures]]:
    return [
        Field(heading, itemgetter("name"), is_number=False),
        figure("calls", "calls", "{:g}".format),
        figure("own time", "time_s", units.seconds),
        figure("share", "share", "{:.0%}".format),
        figure("allocated", "allocated_bytes", units.size),
    ]


def _leaders(entries: list[Figures]) -> list[Figures]:
    """The first of the entries, which are in order of time, and those that allocate most."""
    by_memory = sorted(entries, key=itemgetter("allocated_bytes"), reverse=True)[:_LEADERS_BY_MEMORY]
    return [entry for rank, entry in enumerate(entries) if rank < _LEADERS_BY_TIME or entry in by_memory]
