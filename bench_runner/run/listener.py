"""The interface through which a sweep reports its progress."""

from collections.abc import Sequence

from bench_runner.core.row import Row


class Listener:
    """Receives a sweep's progress. This base class ignores all of it."""

    def sweep_started(self, sweep_id: str, rows: Sequence[Row]) -> None:
        """Called first, with the rows that are about to be measured if those are known."""

    def began(self, activity: str) -> None:
        """Called with a few words on what runs from now on, such as `timing the export`. They are shown if it lasts."""

    def benchmark_started(self, row: Row) -> None:
        """Called before each benchmark, with a row that has only the planned columns."""

    def benchmark_advanced(self, text: str) -> None:
        """Called with a few words on how far a long benchmark is."""

    def benchmark_finished(self, row: Row) -> None:
        """Called with each row once it is saved."""

    def note(self, text: str) -> None:
        """Called with anything else that the user should know."""
