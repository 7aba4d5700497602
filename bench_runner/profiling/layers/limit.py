"""Keeps the trace of a long, Python-bound step from filling the memory."""

import ctypes
import sys
import threading
import time
from collections.abc import Callable

_PERIOD_S = 0.05
_GLANCE_S = 50e-6
_BUSY_LIMIT_S = 1.0  # some hundred thousand events at most


class TraceLimit:
    """Says when the calling thread has run Python for too long.

    torch's profiler does not count its events, and each takes about a kilobyte. Long kernels make few of them,
    so only the time counts in which the thread's position keeps changing.
    """

    def __init__(self, is_recording: Callable[[], bool], on_reached: Callable[[], None] | None) -> None:
        """`on_reached` is called in the main thread, between two of its instructions, if that is the calling one."""
        self.is_reached = False
        self._is_recording = is_recording
        self._thread = threading.get_ident()
        self._is_over = threading.Event()
        self._pending_call = None
        if on_reached and threading.current_thread() is threading.main_thread():
            self._pending_call = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(lambda _: on_reached() or 0)
        threading.Thread(target=self._watch, name="bench-runner-trace-limit", daemon=True).start()

    def close(self) -> None:
        self._is_over.set()

    def _watch(self) -> None:
        busy_s = 0.0
        while busy_s < _BUSY_LIMIT_S:
            if self._is_over.wait(_PERIOD_S):
                return
            if self._is_recording() and self._is_moving():
                busy_s += _PERIOD_S
        self.is_reached = True
        if self._pending_call:
            ctypes.pythonapi.Py_AddPendingCall(self._pending_call, None)

    def _is_moving(self) -> bool:
        before = self._position()
        time.sleep(_GLANCE_S)
        return self._position() != before

    def _position(self) -> tuple[int, int] | None:
        frame = sys._current_frames().get(self._thread)
        return frame and (id(frame.f_code), frame.f_lasti)
