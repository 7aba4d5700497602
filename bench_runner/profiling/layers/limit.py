"""Keeps the trace of a long, Python-bound step from filling the memory."""

import sys
import threading
import time
from collections.abc import Callable

from bench_runner.profiling.layers.main_thread import MainThreadCall

_PERIOD_S = 0.015
_WINDOW = 10  # samples
_BUSY_SAMPLES = 7  # of a window, in which the operators then take some 100 microseconds or less
_BUSY_WINDOWS = 2  # That is about 100,000 events.
_BUSY_WINDOWS_BEFORE_BACKWARD = 6  # A forward pass that is cut short costs its backward pass too.
_GLANCE_S = 1e-6  # The system makes some 50 microseconds of that.


class TraceLimit:
    """Says when the calling thread has run Python for too long.

    torch's profiler does not count its events, and each takes a kilobyte and some 15 microseconds to collect.
    Long kernels make few of them, so only the time counts in which the thread's position keeps changing.
    """

    def __init__(
        self, is_recording: Callable[[], bool], awaits_backward: Callable[[], bool], on_reached: Callable[[], None]
    ) -> None:
        """`on_reached` is called between two instructions of the calling thread, but only if that is the main one."""
        self.is_reached = False
        self._is_recording = is_recording
        self._awaits_backward = awaits_backward
        self._thread = threading.get_ident()
        self._is_over = threading.Event()
        self._on_reached = on_reached
        threading.Thread(target=self._watch, name="bench-runner-trace-limit", daemon=True).start()

    def close(self) -> None:
        self._is_over.set()

    def _watch(self) -> None:
        busy_windows = 0
        window: list[bool] = []
        while busy_windows < self._allowed_windows():
            if self._is_over.wait(_PERIOD_S):
                return
            if self._is_recording():
                window.append(self._is_moving())
            if len(window) == _WINDOW:
                busy_windows += sum(window) >= _BUSY_SAMPLES
                window.clear()
        self.is_reached = True
        if self._thread == threading.main_thread().ident:
            MainThreadCall(self._on_reached)

    def _allowed_windows(self) -> int:
        return _BUSY_WINDOWS_BEFORE_BACKWARD if self._awaits_backward() else _BUSY_WINDOWS

    def _is_moving(self) -> bool:
        """A short loop is often at the same place again, so this looks twice."""
        before = self._position()
        for _ in range(2):
            time.sleep(_GLANCE_S)
            if self._position() != before:
                return True
        return False

    def _position(self) -> tuple[int, int] | None:
        frame = sys._current_frames().get(self._thread)
        return frame and (id(frame.f_code), frame.f_lasti)
