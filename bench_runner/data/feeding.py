"""Whether the loader keeps the device fed, and with how few workers."""

import json
from collections.abc import Sequence

from bench_runner.config.planning.groups import paths_of
from bench_runner.config.signature import identity
from bench_runner.core.row import Row
from bench_runner.status import Status

FED_WAIT_SHARE = 0.05


def wait_share(row: Row) -> float:
    return float(row["data_wait_s"] / row["time_s"])


def is_fed(row: Row) -> bool:
    return wait_share(row) <= FED_WAIT_SHARE


def slowest_loading_stage(row: Row) -> str | None:
    stages = [stage for stage in ("read", "transform", "collate") if row[f"{stage}_s"] is not None]
    return max(stages, key=lambda stage: row[f"{stage}_s"], default=None)


def by_all_but_workers(rows: Sequence[Row]) -> list[list[Row]]:
    """The pipeline rows of each setting and kind of device, with the fewest workers first."""
    series: dict[str, list[Row]] = {}
    for row in rows:
        if row["benchmark"] == "pipeline" and row["status"] == Status.OK:
            hashed = identity(row["config"])
            hashed["data"]["workers"] = 0
            key = json.dumps([hashed, paths_of(row["config"]), row["device_name"]], sort_keys=True)
            series.setdefault(key, []).append(row)
    return [sorted(own, key=lambda row: row["workers"] or 0) for own in series.values()]
