"""Names the files of a row, which `prune` may have removed."""

from pathlib import Path

from bench_runner.core.row import Row
from bench_runner.report.text import short_path


def file_of(row: Row, path: Path | str) -> str:
    """The short path of a row's log, trace or program, with a note if it is gone."""
    if row["imported_from"] or Path(path).exists():
        return short_path(path)
    return f"{short_path(path)} (removed or moved)"
