"""Where a training step's time goes and what to change, in words."""

from collections.abc import Iterator, Sequence

from bench_runner.core import units
from bench_runner.core.row import Row
from bench_runner.data.feeding import group_by_all_but_workers, is_fed, slowest_loading_stage, wait_share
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
    """A heading and its sentences for each series of rows that differ only in the loader's workers."""
    all_series = group_by_all_but_workers(rows)
    varying = varying_choices([row for series in all_series for row in series])
    for series in all_series:
        fed = [row for row in series if is_fed(row)]
        best = fed[0] if fed else min(series, key=lambda row: row["time_s"])
        sentences = []
        if len({row["workers"] for row in series}) > 1:
            workers = f"data.workers={best['workers']}"
            if fed:
                sentences.append(f"{workers} is the fewest that keep the device fed.")
            else:
                sentences.append(f"None of these workers keep the device fed. {workers} was quickest.")
        sentences += _explain(best, has_most_workers=best is series[-1])
        yield f"Bottleneck of {describe_row(best, varying)} on {best['device_name']}: {best['bottleneck']}", sentences


def _explain(row: Row, has_most_workers: bool) -> Iterator[str]:
    assert row["bottleneck"] is not None and row["compute_throughput"] is not None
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
        yield _advice_on_workers(row["workers"], row["cpu_count"], has_most_workers)
    if stage := slowest_loading_stage(row):
        yield _LOADING_FIXES[stage]


def _advice_on_workers(workers: int, cores: int | None, has_most_workers: bool) -> str:
    if not has_most_workers:
        return "More workers were no quicker."
    if not workers or cores is None or workers + 1 < cores:
        return "Try more data.workers."
    return f"More workers need more than these {cores} cores."
