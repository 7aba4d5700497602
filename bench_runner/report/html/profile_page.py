"""A script's profile as one page."""

import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from bench_runner.core import units
from bench_runner.profiling.profile import Profile
from bench_runner.report.console import Field, Line
from bench_runner.report.html.roofline_chart import roofline
from bench_runner.report.html.template import read_asset, write_page
from bench_runner.report.html.timeline_chart import PHASE_COLOURS, timeline
from bench_runner.report.profiling import fields, wording
from bench_runner.report.profiling.layer_groups import grouped_layers

_MAX_ROWS = 2000
_MAX_TITLE_LENGTH = 80  # A page is known as ours by its title, within its first bytes.


@dataclass(frozen=True)
class _Table:
    headings: list[str]
    are_numbers: list[bool]
    rows: list[list[str]]
    left_out: int


def write_profile_page(profile: Profile, path: Path) -> None:
    layers = grouped_layers(profile.layers)
    charts = {"timeline": timeline(profile), "roofline": roofline(profile, layers)}
    drawn = {name: asdict(chart) for name, chart in charts.items() if chart}
    phases = [
        {
            "name": phase,
            "colour": PHASE_COLOURS[phase],
            "time": units.seconds(profile.step_phases_s[phase]),
            "share": wording.share_of_step(profile.step_phases_s[phase], profile),
        }
        for phase in wording.phases_of(profile)
    ]
    write_page(
        path,
        "profile.html",
        drawn,
        title=textwrap.shorten(f"Profile of {profile.command}", _MAX_TITLE_LENGTH, placeholder=" …"),
        script=read_asset("profile.js"),
        profile=profile,
        wording=wording,
        step_time=units.seconds(wording.step_time_s(profile)),
        phases=phases,
        charts=charts,
        ranks=_table(fields.rank_fields(profile), profile.ranks),
        modules=_table(fields.module_fields(profile), profile.modules),
        lines=_table(fields.line_fields(), profile.lines),
        layers=_table([*fields.layer_fields(profile), *fields.layer_detail_fields()], layers),
    )


def _table(columns: Sequence[Field[Line]], lines: Sequence[Line]) -> _Table:
    """Returns the cells of the first lines, without the empty columns."""
    shown = lines[:_MAX_ROWS]
    filled = [column for column in columns if any(map(column.text, shown))]
    return _Table(
        headings=[column.heading for column in filled],
        are_numbers=[column.is_number for column in filled],
        rows=[[column.text(line) for column in filled] for line in shown],
        left_out=len(lines) - len(shown),
    )
