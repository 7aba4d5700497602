"""The life of the agent in one process."""

import _thread
import importlib
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from bench_runner.scripts.agent import Agent
from bench_runner.scripts.boot.channel import Channel, Kind, Request
from bench_runner.scripts.boot.holding import hold_other_threads, wait_forever
from bench_runner.scripts.boot.stacks import describe_frame


@contextmanager
def reporting_faults(channel: Channel) -> Iterator[None]:
    """Sends an exception of ours to the supervisor, so that the script never sees it."""
    try:
        yield
    except Exception:
        channel.send(Kind.FAULT, traceback.format_exc())


def report_crash(channel: Channel) -> None:
    """Sends the exception that ended the main thread, if one did. This way needs no `sys.excepthook`."""
    error = getattr(sys, "last_value", None)
    outermost = getattr(getattr(sys, "last_traceback", None), "tb_frame", None)
    is_caught = outermost and outermost.f_back  # pytest and IPython also note exceptions there.
    if error and not is_caught:
        channel.send(Kind.CRASHED, "".join(traceback.format_exception(error)))


class Context:
    """The `AgentContext` of a process that has imported torch."""

    def __init__(self, channel: Channel, request: Request) -> None:
        self.options = request.options
        self.folder = Path(request.folder)
        self._channel = channel
        self._request = request
        self.launched_s = self._time_of_first(Kind.LAUNCHED)
        self._agent: Agent | None = None
        self._has_called = False
        self._due_s = math.inf
        self._finishing = threading.Lock()  # never released, since only one thread may finish
        self._is_stopping = False
        self._has_finished = False
        # `threading` does not list such a thread, so a script that joins all threads does not wait for it.
        _thread.start_new_thread(self._stop_when_told, ())

    def start_agent(self) -> None:
        module_name, _, class_name = self._request.agent.partition(":")
        self._agent = getattr(importlib.import_module(module_name), class_name)(self)

    def note_call(self) -> None:
        if self._has_called:
            return
        self._has_called = True
        with reporting_faults(self._channel):
            self._channel.send(Kind.CALLED)
            self._due_s = self._time_of_first(Kind.CALLED) + self._request.seconds
            self._finish_when_terminated()

    def is_due(self) -> bool:
        return time.monotonic() >= self._due_s

    def stop(self) -> NoReturn:
        is_first = self._finishing.acquire(blocking=False)
        self._channel.send(Kind.STOP)
        with reporting_faults(self._channel):
            self._channel.signal_stop()
            if is_first:
                self._hold_and_finish()
        wait_forever()

    def end(self) -> None:
        """Reports, since the process is about to exit."""
        if self._finishing.acquire(blocking=False):
            self._finish()
        elif self._is_stopping:
            wait_forever()

    def detach(self) -> None:
        """Gives up the agent, which this process has only inherited, or which it must not have."""
        agent = self._agent
        self._agent = None
        self._has_called = True
        self._due_s = math.inf
        if agent:
            with reporting_faults(self._channel):
                agent.detach()

    def _time_of_first(self, kind: Kind) -> float:
        events = Channel(self._channel.folder).receive()
        return next((event.time_s for event in events if event.kind is kind), time.monotonic())

    def _stop_when_told(self) -> None:
        with reporting_faults(self._channel):
            self._channel.wait_for_stop()
            if self._finishing.acquire(blocking=False):
                self._hold_and_finish()

    def _hold_and_finish(self) -> None:
        self._is_stopping = True
        main_thread = threading.main_thread()
        hold_other_threads()
        main_frame = sys._current_frames().get(main_thread.ident or 0)
        self._channel.send(Kind.HELD, describe_frame(main_frame))
        if main_frame is None or main_frame.f_code.co_name == "_shutdown":  # It only waits for other threads.
            report_crash(self._channel)
        for stream in (sys.__stdout__, sys.__stderr__):
            with suppress(OSError, ValueError, RuntimeError):
                if stream:
                    stream.flush()
        self._finish()

    def _finish(self) -> None:
        if self._agent and self._has_called:
            with reporting_faults(self._channel):
                self._channel.write_result(self._agent.finish())
        self._has_finished = True
        self._channel.send(Kind.FINISHED)

    def _finish_when_terminated(self) -> None:
        """Leaving `with multiprocessing.Pool()` terminates its workers, which may be all that called a module."""
        multiprocessing = sys.modules.get("multiprocessing")
        if not multiprocessing or not multiprocessing.parent_process():
            return
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_termination)

    def _on_termination(self, *_: object) -> None:
        if self._finishing.acquire(blocking=False):
            self._finish()
        if self._has_finished:  # Otherwise this has interrupted the report of a process that is exiting anyway.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)
