"""The rows' causes of failure and their warnings, each once."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench_runner.core.row import Row
from bench_runner.status import Status


@dataclass(frozen=True)
class Note:
    kind: str  # a status, or `warning`
    message: str
    rows: list[Row]

    @property
    def subject(self) -> str:
        others = f" and {len(self.rows) - 1:,} more" if len(self.rows) > 1 else ""
        return f"{self.rows[0]['signature']} {self.rows[0]['benchmark']}{others}"


def causes_and_warnings(rows: Sequence[Row]) -> list[Note]:
    noted: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        if row["status"] != Status.OK:
            noted.setdefault((row["status"], row["error"]), []).append(row)
        for warning in (row["warnings"] or "").splitlines():
            noted.setdefault(("warning", warning), []).append(row)
    return [Note(kind, message, affected) for (kind, message), affected in noted.items()]
