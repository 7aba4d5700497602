"""Keeps a stopped script's threads from running any more of its code, while its agent reports.

Raising an exception in them would run the script's handlers, and exiting would make the other ranks fail into theirs.
So they wait until they are killed.
"""

import ctypes
import signal
import sys
import threading
from types import FrameType
from typing import NoReturn

from bench_runner.scripts.boot.stacks import is_ours, outwards

_THREAD_MACHINERY = ("/threading.py", "/concurrent/futures/thread.py")


def wait_forever(*_: object) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGALRM, signal.SIGCHLD, signal.SIGINT, signal.SIGTERM})
    while True:
        threading.Event().wait()


def hold_other_threads() -> None:
    """Holds the main thread at its next bytecode, and the others before they open, remove or start anything."""
    running = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}

    def on_audit_event(*_: object) -> None:
        if threading.get_ident() in running:
            running.remove(threading.get_ident())
            _hold_this_thread()

    sys.addaudithook(on_audit_event)
    if threading.main_thread().ident in running:
        running.remove(threading.main_thread().ident)
        ctypes.pythonapi.Py_AddPendingCall(_PENDING_CALL, None)


def _hold_main_thread(_: object) -> int:
    _hold_this_thread()
    return 0


_PENDING_CALL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_hold_main_thread)


def _hold_this_thread() -> None:
    """Waits here, or else as soon as the thread has left the code whose locks the agent may need."""
    frames = [frame for frame in outwards(sys._getframe()) if frame.f_code.co_filename != __file__]
    depths = [depth for depth, frame in enumerate(frames) if _may_hold_lock(frame)]
    if not depths:
        wait_forever()
    for frame in frames[depths[-1] + 1 :]:
        # The agent may wait for the end of a thread that it started.
        if not frame.f_code.co_filename.endswith(_THREAD_MACHINERY):
            frame.f_trace = wait_forever
            frame.f_trace_opcodes = True
    sys.settrace(lambda *_: None)


def _may_hold_lock(frame: FrameType) -> bool:
    return is_ours(frame.f_code.co_filename) or frame.f_code.co_name == "_find_spec"
