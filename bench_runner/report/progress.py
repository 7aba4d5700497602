"""Progress on standard error: a line for each result, and on a terminal a bar below them."""

import threading
import time
from collections.abc import Sequence
from typing import Self, TextIO

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from bench_runner.benchmarks.spec import STEP_SETTINGS
from bench_runner.core import units
from bench_runner.core.row import Row
from bench_runner.report.console import failure_note, make_console, say, status_style
from bench_runner.report.fields import describe_row, speedup_text, telling_host_bytes
from bench_runner.report.forecast import Forecast
from bench_runner.report.text import printable
from bench_runner.run.listener import Listener
from bench_runner.status import Status
from bench_runner.store.differences import MAIN_SETTINGS, varying_keys
from bench_runner.store.store import Store

_QUIET_S = 10  # between two lines on a long benchmark, where there is no bar to show it


class Progress(Listener):
    def __init__(self, stream: TextIO, store: Store) -> None:
        self._console = make_console(stream)
        self._store = store
        self._lock = threading.Lock()
        self._live: Live | None = None
        self._is_terminal = stream.isatty()
        self._total = self._done = 0
        self._varying: list[str] = []
        self._forecast = Forecast([], [])
        self._left_s: float | None = None
        self._current = self._advance = ""
        self._start = self._last_result = self._last_advance = time.monotonic()

    def sweep_started(self, sweep_id: str, rows: Sequence[Row]) -> None:
        self._total, self._varying = len(rows), varying_keys(rows)
        self._forecast = Forecast(rows, self._varying)
        self._start = time.monotonic()
        if not rows:
            self._varying = [*MAIN_SETTINGS, *(f"suite.train.{name}" for name in STEP_SETTINGS)]
            say(self._console, f"Sweep {sweep_id}")
            return
        experiments = units.counted(len({row["position"] for row in rows}), "experiment")
        say(self._console, f"Sweep {sweep_id}: {experiments}, {units.counted(len(rows), 'benchmark')} to run.")
        if self._is_terminal:
            # Once a second, since drawing takes CPU time from the model.
            self._live = Live(console=self._console, get_renderable=self._bar, refresh_per_second=1, transient=True)
            self._live.start()

    def benchmark_started(self, row: Row) -> None:
        self._current = describe_row(row, self._varying)
        self._advance = ""

    def benchmark_advanced(self, text: str) -> None:
        self._advance = text and f"{text}  "
        if text and not self._live and time.monotonic() - max(self._last_result, self._last_advance) > _QUIET_S:
            self._last_advance = time.monotonic()
            self.note(f"{self._current}: {text}")

    def note(self, text: str) -> None:
        say(self._console, text, "dim")

    def benchmark_finished(self, row: Row) -> None:
        with self._lock:  # Each local GPU has a thread.
            self._report(row)

    def _report(self, row: Row) -> None:
        self._done += 1
        self._last_result = time.monotonic()
        self._forecast.finished(row, self._last_result - self._start)
        self._left_s = self._forecast.left_s()
        if row["status"] == Status.OK:
            result = units.seconds(row["time_s"])
            result += "" if row["peak_memory_bytes"] is None else f", {units.size(row['peak_memory_bytes'])}"
            result += f", {units.size(host)} on the host" if (host := telling_host_bytes(row)) else ""
            result += f", {speedup_text(row)}" if row["verdict"] else ""
            result += f" {row['verdict']}" if row["verdict"] and row["verification"] != "screened" else ""
        else:
            result = failure_note(row, self._store)
        total = f"/{self._total}" if self._total else ""
        left = "" if self._is_terminal or self._done >= self._total else self._time_left(", ")
        line = f"[{self._done}{total}{left}] {describe_row(row, self._varying)}: {result}"
        say(self._console, line, status_style(row["status"]))

    def _time_left(self, before: str) -> str:
        """Nothing if there is no estimate, or it has run out."""
        if self._left_s is None or (left_s := self._left_s - (time.monotonic() - self._last_result)) < -1:
            return ""
        return f"{before}{units.clock(max(0.0, left_s))} left"

    def _bar(self) -> Table:
        counts = f"{self._done}/{self._total}  {units.clock(time.monotonic() - self._start)}{self._time_left('  ')}"
        line = Table.grid(padding=(0, 2), expand=True)
        line.add_column(width=20)
        line.add_column(no_wrap=True)
        line.add_column(no_wrap=True, ratio=1)
        line.add_row(
            ProgressBar(self._total, self._done, width=20),
            Text(counts),
            Text(printable(self._advance + self._current), "dim"),
        )
        return line

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()
