"""Finds the best values of a column, among rows that did the same work on the same kind of device."""

from collections.abc import Sequence

from bench_runner.config.variants import with_first_values
from bench_runner.core import tree
from bench_runner.core.row import Row
from bench_runner.report.paper.caveats import is_sound
from bench_runner.report.paper.digits import plain_number
from bench_runner.report.paper.quantity import SCORES, Quantity
from bench_runner.store.settings import benchmark_of, is_untrained

_LOWER_IS_BETTER = ("time_s", "peak_memory_bytes", "step_memory_bytes")
_SPEEDS = ("throughput", "realtime_factor", "tokens_per_s")  # for each item, so that batch sizes compare
_HIGHER_IS_BETTER = (*_SPEEDS, "speedup", *SCORES)


def best_rows(rows: Sequence[Row], quantity: Quantity) -> list[Row]:
    """In each group of comparable rows, the best and those that cannot be told from it."""
    if quantity.column not in (*_LOWER_IS_BETTER, *_HIGHER_IS_BETTER):
        return []
    groups: dict[str, list[Row]] = {}
    for row in rows:
        if quantity.value(row) is not None and _may_be_ranked(row, quantity):
            groups.setdefault(repr(_work_of(row, quantity.column)), []).append(row)
    return [row for group in groups.values() for row in _leaders(group, quantity)]


def _may_be_ranked(row: Row, quantity: Quantity) -> bool:
    if quantity.column in SCORES and is_untrained(row):
        return False
    return is_sound(row) and not row["keeps_growing"]


def _work_of(row: Row, column: str) -> list[object]:
    """What two rows must share for this column to compare. The model and its setting are what is compared."""
    config = row["config"]
    benchmark = benchmark_of(row)
    work: list[object] = [row["benchmark"], row["track_s"], row["new_tokens"], row["calls"], row["data_items"]]
    if benchmark.reads_data or benchmark.replays_calls:
        work += [tree.get(config, f"data.{key}") for key in ("source", "path", "target")]
    if benchmark.replays_calls:
        work += [config["verify"].get("input"), row["example_hash"]]
    if column in SCORES:
        return [*work, tree.get(config, "suite.validate.max_length")]

    work.append(row["device_name"])
    takes_whole_input = benchmark.is_whole_job or benchmark.is_one_pass  # however that is cut up
    if not takes_whole_input and column != "realtime_factor":
        work.append(_item_shapes(row))
    if not takes_whole_input and column not in _SPEEDS:
        work.append(row["batch_size"])
    if column == "speedup":  # which is over the row's own baseline
        work += [with_first_values(config)["model"], config.get("baseline"), row["chunk_size"], row["batch_size"]]
        work.append(row["world_size"])
    return work


def _item_shapes(row: Row) -> list[list[int]]:
    shapes = row["input_shape"] or [[]]
    if not isinstance(shapes[0], list):
        shapes = [shapes]
    return [shape[1:] for shape in shapes]


def _leaders(group: Sequence[Row], quantity: Quantity) -> list[Row]:
    """The best row and its ties. None if the group has only one value, which then leads nothing."""

    def value(row: Row) -> float:
        return quantity.value(row) or 0.0

    if len({plain_number(value(row)) for row in group}) < 2:
        return []
    best = min(group, key=value) if quantity.column in _LOWER_IS_BETTER else max(group, key=value)
    best_low, best_high = quantity.interval(best) or (value(best), value(best))

    def ties(row: Row) -> bool:
        low, high = quantity.interval(row) or (value(row), value(row))
        return (low <= best_high and best_low <= high) or plain_number(value(row)) == plain_number(value(best))

    return list(filter(ties, group))
