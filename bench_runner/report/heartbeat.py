"""Notes on standard error, with a line on what is running whenever there has been none for a while."""

import threading
import time
from typing import Self, TextIO

from bench_runner.core import units
from bench_runner.report.console import make_console, say
from bench_runner.run.listener import Listener

QUIET_S = 15.0


class Heartbeat(Listener):
    """The listener that prints notes, and within its `with` block is never silent for longer than `quiet_s`.

    Its thread sleeps until a line is due, so it takes no time from a worker that is being timed.
    """

    def __init__(self, stream: TextIO, quiet_s: float = QUIET_S) -> None:
        self._console = make_console(stream)
        self._quiet_s = quiet_s
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._last_line = time.monotonic()
        self.began("starting")

    def __enter__(self) -> Self:
        self.reset()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        self._thread.join()

    def began(self, activity: str) -> None:
        self._activity = activity
        self._advance = ""  # how far it has come
        self._began = time.monotonic()

    def benchmark_advanced(self, text: str) -> None:
        self._advance = text

    def note(self, text: str) -> None:
        self.say(text, "dim")

    def say(self, text: str, style: str = "") -> None:
        self.reset()
        say(self._console, text, style)

    def reset(self) -> None:
        """Starts the silence anew, as when something else has printed a line."""
        self._last_line = time.monotonic()

    def _beat(self) -> None:
        while not self._has_ended.wait(self._last_line + self._quiet_s - time.monotonic()):
            if time.monotonic() >= self._last_line + self._quiet_s:
                self._break_silence()

    def _break_silence(self) -> None:
        line = f"  ... {self._activity}, {units.clock(time.monotonic() - self._began)} so far"
        if self._advance:
            line += f": {self._advance}"
        self.note(line)
