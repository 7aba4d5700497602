"""Whether the loader keeps the device fed, and with how few workers."""

import json
from collections.abc import Sequence

from bench_runner.config.planning.groups import paths_of
from bench_runner.config.signature import identity
from bench_runner.core.row import Row
from bench_runner.status import Status

FED_WAIT_SHARE = 0.05


def wait_share(row: Row) -> float:
    """The share of a pipeline's step in which the device waited for the loader."""
    wait_s = row["data_wait_s"]
    assert wait_s is not None
    return float(wait_s / row["time_s"])


def is_fed(row: Row) -> bool:
    return wait_share(row) <= FED_WAIT_SHARE


def slowest_loading_stage(row: Row) -> str | None:
    """`read`, `transform` or `collate`. None if the row has no time for any of them."""
    times = {"read": row["read_s"], "transform": row["transform_s"], "collate": row["collate_s"]}
    measured = {stage: time_s for stage, time_s in times.items() if time_s is not None}
    return max(measured, key=lambda stage: measured[stage], default=None)


def group_by_all_but_workers(rows: Sequence[Row]) -> list[list[Row]]:
    """Groups the pipeline rows that differ only in `data.workers`. Each group starts with the fewest workers."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        if row["benchmark"] == "pipeline" and row["status"] == Status.OK:
            hashed = identity(row["config"])
            hashed["data"]["workers"] = 0
            key = json.dumps([hashed, paths_of(row["config"]), row["device_name"]], sort_keys=True)
            groups.setdefault(key, []).append(row)
    return [sorted(group, key=lambda row: row["workers"] or 0) for group in groups.values()]
