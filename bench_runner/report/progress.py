"""Progress on standard error: a line for each result, and on a terminal a bar below them."""

import threading
import time
from collections.abc import Sequence
from typing import TextIO

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from bench_runner.benchmarks.spec import STEP_SETTINGS
from bench_runner.core import units
from bench_runner.core.row import Row
from bench_runner.report.console import failure_note, status_style
from bench_runner.report.fields import describe_row, host_memory_text, speedup_text
from bench_runner.report.forecast import Forecast
from bench_runner.report.heartbeat import Heartbeat
from bench_runner.report.text import printable
from bench_runner.status import Status
from bench_runner.store.differences import MAIN_SETTINGS, varying_keys
from bench_runner.store.settings import was_cut_off
from bench_runner.store.store import Store

_BAR_WIDTH = 20


class Progress(Heartbeat):
    """The listener that prints a sweep's progress. Leaving its `with` block takes the bar away."""

    def __init__(self, stream: TextIO, store: Store) -> None:
        super().__init__(stream)
        self._store = store
        self._lock = threading.Lock()
        self._live: Live | None = None
        self._is_terminal = stream.isatty()
        self._total = 0
        self._done = 0
        self._varying: list[str] = []
        self._forecast = Forecast([], [])
        self._left_s: float | None = None  # as of the last result
        self._start = self._last_result = time.monotonic()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        if self._live:
            self._live.stop()

    def sweep_started(self, sweep_id: str, rows: Sequence[Row]) -> None:
        self._total = len(rows)
        self._varying = varying_keys(rows)
        self._forecast = Forecast(rows, self._varying)
        self._start = time.monotonic()
        if not rows:  # A search plans as it goes, so any of its settings may vary.
            self._varying = [*MAIN_SETTINGS, *(f"suite.train.{name}" for name in STEP_SETTINGS)]
            self.say(f"Sweep {sweep_id}")
            return
        experiments = units.counted(len({row["position"] for row in rows}), "experiment")
        self.say(f"Sweep {sweep_id}: {experiments}, {units.counted(len(rows), 'benchmark')} to run.")
        if self._is_terminal:
            # Once a second, since drawing takes CPU time from the model.
            self._live = Live(console=self._console, get_renderable=self._bar, refresh_per_second=1, transient=True)
            self._live.start()

    def benchmark_started(self, row: Row) -> None:
        self.began(self._describe(row))

    def benchmark_finished(self, row: Row) -> None:
        with self._lock:  # Each local GPU has a thread.
            self._done += 1
            self._last_result = time.monotonic()
            self._forecast.finished(row, self._last_result - self._start)
            self._left_s = self._forecast.left_s()
            line = f"[{self._counter()}] {self._describe(row)}: {self._outcome(row)}"
            self.say(line, status_style(row["status"]))

    def _break_silence(self) -> None:
        if self._live:  # The bar shows what is running.
            self.reset()
        else:
            super()._break_silence()

    def _describe(self, row: Row) -> str:
        if not self._total and row["benchmark"] == "replay":  # A search leaves its calls their own sizes.
            return describe_row(row, [key for key in self._varying if not key.endswith("_size")])
        return describe_row(row, self._varying)

    def _counter(self) -> str:
        """The start of a result's line, such as `3/8, 0:40 left`."""
        if not self._total:
            return str(self._done)
        counter = f"{self._done}/{self._total}"
        time_left = self._time_left()
        if time_left and not self._is_terminal and self._done < self._total:
            counter += f", {time_left}"
        return counter

    def _outcome(self, row: Row) -> str:
        if row["status"] != Status.OK:
            return failure_note(row, self._store)
        if not self._total and was_cut_off(row):
            return "its time ran out"
        parts = []
        # A search's probes run minutes apart, so the ratio of their times is not the speed-up that pairs give.
        if self._total or not row["verdict"]:
            parts.append(units.seconds(row["time_s"]))
        if row["peak_memory_bytes"] is not None:
            parts.append(units.size(row["peak_memory_bytes"]))
        host_memory = host_memory_text(row)
        if host_memory:
            parts.append(f"{host_memory} on the host")
        if row["verdict"]:
            parts.append(speedup_text(row))
            if row["verification"] != "screened":
                parts[-1] += f" {row['verdict']}"
        return ", ".join(parts)

    def _time_left(self) -> str:
        """The estimate in words. It is empty if there is none, or if it has run out."""
        if self._left_s is None:
            return ""
        left_s = self._left_s - (time.monotonic() - self._last_result)
        if left_s < -1:
            return ""
        return f"{units.clock(max(0.0, left_s))} left"

    def _bar(self) -> Table:
        counts = [f"{self._done}/{self._total}", units.clock(time.monotonic() - self._start), self._time_left()]
        activity = [self._advance, self._activity]
        line = Table.grid(padding=(0, 2), expand=True)
        line.add_column(width=_BAR_WIDTH)
        line.add_column(no_wrap=True)
        line.add_column(no_wrap=True, ratio=1)
        line.add_row(
            ProgressBar(self._total, self._done, width=_BAR_WIDTH),
            Text("  ".join(filter(None, counts))),
            Text(printable("  ".join(filter(None, activity))), "dim"),
        )
        return line
