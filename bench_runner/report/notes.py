"""The rows' causes of failure and their warnings, each once."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench_runner.core.row import Row
from bench_runner.status import Status, is_failure

WARNING = "warning"


@dataclass(frozen=True)
class Note:
    """One error or warning, with all rows that have it."""

    kind: str  # a status, or WARNING
    message: str
    rows: list[Row]

    @property
    def is_failure(self) -> bool:
        return self.kind != WARNING and is_failure(self.kind)

    @property
    def subject(self) -> str:
        """The first row that has the note, and how many more do."""
        first = f"{self.rows[0]['signature']} {self.rows[0]['benchmark']}"
        if len(self.rows) == 1:
            return first
        return f"{first} and {len(self.rows) - 1:,} more"


def causes_and_warnings(rows: Sequence[Row]) -> list[Note]:
    rows_by_note: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        if row["status"] != Status.OK:
            rows_by_note.setdefault((row["status"], row["error"] or ""), []).append(row)
        for warning in (row["warnings"] or "").splitlines():
            rows_by_note.setdefault((WARNING, warning), []).append(row)
    return [Note(kind, message, affected) for (kind, message), affected in rows_by_note.items()]
