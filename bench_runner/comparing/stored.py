"""Compares stored rows, without measuring anything."""

from collections.abc import Sequence

from bench_runner.comparing.comparison import Comparison, memory_ratio
from bench_runner.comparing.drift import disturbance_of
from bench_runner.comparing.matching import load_rows, match
from bench_runner.comparing.sides import CompareOptions, Side
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row
from bench_runner.store.store import Store
from bench_runner.timing.verdict import Ratio, confidence_for


def compare_as_stored(store: Store, sides: Sequence[Side], options: CompareOptions, drift: float) -> list[Comparison]:
    """Returns a comparison for each row of A. `drift` is the share by which stored times may differ by chance."""
    names_code = any(side.names_code or side.python for side in sides)
    if names_code or options.overrides or options.import_from or options.carried:
        raise UsageError("A commit, a checkout, a Python or a setting applies only to a new measurement. Add --live.")
    a, b = (load_rows(store, side) for side in sides)
    if a == b and a.is_one_experiment:
        a = a.without_latest_run(sides[0].name)
    return compare_pairs(match(a, b, across_devices=all(side.device for side in sides)), drift)


def compare_pairs(pairs: list[tuple[Row, Row | None]], drift: float) -> list[Comparison]:
    """Judges each pair of rows. The more pairs there are, the more confidence each verdict needs."""
    if any(row and row["status"] is None for pair in pairs for row in pair):
        raise UsageError("An experiment has not run yet. Reproduce it first, or add --live.")
    confidence = confidence_for(sum(_are_timed(a, b) for a, b in pairs))
    return [_compare(a, b, drift, confidence) for a, b in pairs]


def _are_timed(a: Row, b: Row | None) -> bool:
    return bool(b and a["time_s"] and b["time_s"])


def _compare(a: Row, b: Row | None, drift: float, confidence: float) -> Comparison:
    if b is None or not _are_timed(a, b):
        return Comparison(a, b)
    notes = []
    for name, row in (("A", a), ("B", b)):
        disturbance = disturbance_of(row)
        if disturbance:
            notes.append(
                f"{name}'s run of {row['signature']} had {disturbance}, so its time gives no verdict. Measure it again."
            )
    ratio = None if notes else Ratio.of_stored(a, b, drift, confidence)
    return Comparison(a, b, ratio=ratio, memory_ratio=memory_ratio(a, b), notes=notes)
