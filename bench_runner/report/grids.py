"""What a named grid says when it is run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from bench_runner.config.experiment import Experiment
from bench_runner.config.planning.groups import place_of
from bench_runner.core import units
from bench_runner.core.row import Row, value_of
from bench_runner.report.fields import describe_row
from bench_runner.report.text import short_path
from bench_runner.run.grid import GridChange
from bench_runner.store.differences import varying_keys
from bench_runner.store.rows import planned_row

_MOST_LISTED = 20
_ENVIRONMENT_THAT_MATTERS = ("torch_version", "device_name")


def describe_change(name: str, points: Sequence[Experiment], change: GridChange) -> Iterator[str]:
    """Yields the lines that count a grid's points, and list those that left it."""
    summary = f"Grid {name}: {units.counted(len(points), 'point')}, {len(change.new):,} to measure."
    if change.edited_files and change.new:
        summary += f" {short_path(change.edited_files[0])} was edited, so the points that use it are measured again."
    yield summary
    if not change.left:
        return
    yield f"{units.counted(len(change.left), 'point')} left the grid. Their results stay in the store:"
    rows = [planned_row(point, point.benchmarks[0], None, None) for point in (*change.left, *points)]
    varying = varying_keys(rows)
    for row in rows[: min(len(change.left), _MOST_LISTED)]:
        yield "  " + describe_row(row, varying).removesuffix(f" {row['benchmark']}")
    if len(change.left) > _MOST_LISTED:
        yield f"  and {len(change.left) - _MOST_LISTED:,} more"


def mixed_environments(rows: Sequence[Row]) -> Iterator[str]:
    """Yields a warning if rows that asked for the same place met another torch or another kind of device there."""
    for column in _ENVIRONMENT_THAT_MATTERS:
        values_at: dict[tuple[str, str], set[str]] = defaultdict(set)
        for row in rows:
            if value_of(row, column):
                values_at[place_of(row["config"]), row["benchmark"]].add(value_of(row, column))
        values = max(values_at.values(), key=len, default=set())
        if len(values) > 1:
            yield (
                f"The grid's points differ in {column}: {', '.join(sorted(values))}. "
                "To measure them all again, give the grid a new name."
            )
