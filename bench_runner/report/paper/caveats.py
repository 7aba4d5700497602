"""What a reader must know about a row's figure, for a table's footnotes and a figure's."""

from collections.abc import Iterator

from bench_runner.core.row import Row
from bench_runner.report.paper.quantity import SCORES, Quantity
from bench_runner.status import Status
from bench_runner.store.settings import benchmark_of, is_untrained
from bench_runner.tuning.advice import is_trusted, is_verified

_FAILURES = {Status.OOM: "out of memory", Status.MISMATCH: "wrong output", Status.TIMEOUT: "timed out"}


def failure_of(row: Row) -> str:
    """How a row that is not `ok` ended, in words."""
    return _FAILURES.get(Status(row["status"]), row["status"])


def is_sound(row: Row) -> bool:
    """Whether a row passed its check and loses nothing, or is of a benchmark that has no check."""
    if row["status"] == Status.OK and not (benchmark_of(row).verifies or row["variant"]):
        return True
    return is_trusted(row)


def is_lower_bound(row: Row, quantity: Quantity) -> bool:
    return quantity.column in ("flops", "flops_per_s") and bool(row["flops_partial"])


def caveats_of(row: Row, quantity: Quantity) -> Iterator[str]:
    """Yields a sentence for each reason not to take the row's value as it stands."""
    if is_lower_bound(row, quantity):
        yield "Partial count: some operators have no formula."
    if not quantity.is_measured or quantity.column == "flops":
        return
    if quantity.is_timed and (row["cpu_shared"] or row["gpu_shared"]):
        yield "Timed while another program used the device."
    if quantity.is_timed and row["throttled"]:
        yield "Timed while the GPU was throttled."
    if row["keeps_growing"]:
        yield "Time or memory grew from step to step."
    if quantity.column.startswith("epoch_") and row["epoch_kind"] == "projected":
        yield "The epoch is projected from some of its steps."
    if quantity.column in SCORES and is_untrained(row):
        yield "The weights are untrained."
    if not is_sound(row):
        yield "Lossy: the output differs from fp32's." if is_verified(row) else "The output was not verified."


class Footnotes:
    """Gives each distinct note a letter, in the order of first use."""

    def __init__(self) -> None:
        self.letters: dict[str, str] = {}  # by note

    def letter_of(self, note: str) -> str:
        return self.letters.setdefault(note, chr(ord("a") + len(self.letters)))
