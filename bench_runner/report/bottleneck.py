"""Where a training step's time goes and what to change, in words."""

from collections.abc import Iterator, Sequence

from bench_runner.core import units
from bench_runner.core.row import Row
from bench_runner.data.feeding import by_all_but_workers, is_fed, slowest_loading_stage, wait_share
from bench_runner.report.fields import describe_row
from bench_runner.store.differences import varying_choices

_LOADING_FIXES = {
    "read": "Reading and decoding take longest: use smaller or faster files, or a local disk.",
    "transform": "The transforms take longest: make them cheaper, or move them to the device.",
    "collate": "Collating takes longest: for images, try data.collate=uint8.",
}
_FIXES = {
    "compute": "The model is the bottleneck. Sweep precision and optimize.",
    "transfer": "Copying to the device is the bottleneck. Try data.prefetcher=true, or for images data.collate=uint8.",
    "augmentation": "Augmenting on the device is the bottleneck.",
}


def bottlenecks(rows: Sequence[Row]) -> Iterator[tuple[str, list[str]]]:
    """A heading and its sentences, for each setting."""
    all_series = by_all_but_workers(rows)
    varying = varying_choices([row for series in all_series for row in series])
    for series in all_series:
        fed = [row for row in series if is_fed(row)]
        row = fed[0] if fed else min(series, key=lambda one: one["time_s"])
        lines = list(_explain(row, has_most_workers=row is series[-1]))
        if len({one["workers"] for one in series}) > 1:
            workers = f"data.workers={row['workers']}"
            found = f"{workers} is the fewest that keep the device fed."
            lines.insert(0, found if fed else f"None of these workers keep the device fed. {workers} was quickest.")
        yield f"Bottleneck of {describe_row(row, varying)} on {row['device_name']}: {row['bottleneck']}", lines


def _explain(row: Row, has_most_workers: bool) -> Iterator[str]:
    yield (
        f"The device waits for data {wait_share(row):.0%} of the time. It gets through {units.rate(row['throughput'])} "
        f"items/s, and could do {units.rate(row['compute_throughput'])} with no loader."
    )
    if row["bottleneck"] != "data":
        yield _FIXES[row["bottleneck"]]
        if not is_fed(row):
            yield f"The loader comes second: a quicker one would save at most that {wait_share(row):.0%}."
        return
    if is_fed(row):
        yield "The loader only just keeps up, so a faster model would wait for it."
    elif row["workers"] is not None:
        if not has_most_workers:
            yield "More workers were no quicker."
        elif row["workers"] + 1 < row["cpu_count"] or not row["workers"]:
            yield "Try more data.workers."
        else:
            yield f"More workers need more than these {row['cpu_count']} cores."
    if stage := slowest_loading_stage(row):
        yield _LOADING_FIXES[stage]
