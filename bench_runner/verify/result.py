"""What the check of one row comes to."""

from dataclasses import dataclass, field

from bench_runner.core.row import CheckOutcome, Row
from bench_runner.status import Status


@dataclass(frozen=True)
class Verification:
    outcome: CheckOutcome | None
    figures: Row = field(default_factory=Row)  # the check's other columns
    problem: str | None = None  # why the row cannot be `ok`
    warnings: list[str] = field(default_factory=list)
    status: Status = Status.MISMATCH  # the row's, if there is a problem

    @property
    def columns(self) -> Row:
        return self.figures | {"verification": self.outcome}
