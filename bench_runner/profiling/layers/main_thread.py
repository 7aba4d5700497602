"""Runs a function in the main thread, since only the traced thread can pause or end its trace."""

import ctypes
import threading
from collections.abc import Callable

_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
_posted: list[object] = []  # A callback must outlive its call, which may come at any time.


class MainThreadCall:
    """Has the main thread call a function between two of its instructions."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function
        self._has_begun = threading.Event()
        self._has_ended = threading.Event()
        callback = _CALLBACK(self._run)
        _posted.append(callback)
        ctypes.pythonapi.Py_AddPendingCall(callback, None)

    def wait(self, seconds_to_begin: float) -> None:
        if self._has_begun.wait(seconds_to_begin):
            self._has_ended.wait()

    def _run(self, _: object) -> int:
        self._has_begun.set()
        try:
            self._function()
        finally:
            self._has_ended.set()
        return 0
