"""Whoever wants to know how a sweep is getting on."""

from collections.abc import Sequence

from bench_runner.core.row import Row


class Listener:
    """As it stands, it says nothing."""

    def sweep_started(self, sweep_id: str, rows: Sequence[Row]) -> None:
        """`rows` are those about to be measured, if that is known."""

    def benchmark_started(self, row: Row) -> None:
        """`row` has only the planned columns."""

    def benchmark_advanced(self, text: str) -> None:
        """A few words on how far a long benchmark is."""

    def benchmark_finished(self, row: Row) -> None:
        """It is saved by then."""

    def note(self, text: str) -> None:
        """Anything else that the user should know."""
