"""The agent that times a script's calls, with or without an export, and stops it after a given one."""

import hashlib
import sys
import threading
import time
from typing import Any

import torch

from bench_runner.portable.outermost import ModuleCall, intercept
from bench_runner.scripts.agent import Agent, AgentContext
from bench_runner.scripts.generated import is_generate, tokens_of

_FIRST_CALLS = 16  # among which the export is loaded. A resampler or a transform may come before the model.


class _ThreadState(threading.local):
    is_timing = False


class Stopwatch(Agent):
    """Its option `last_call` is the number of the call to stop after. With None, the run's time decides."""

    def __init__(self, context: AgentContext) -> None:
        super().__init__(context)
        self._last_call: int | None = context.options["last_call"]
        self._lock = threading.Lock()
        self._calls = 0
        self._first_ends_s: list[float] = []
        self._loading_s = 0.0
        self._last_loading_call = 0  # of the first ones, counted from 0
        self._last_end_s = 0.0
        self._generated: list[str] = []  # the digest of each call's tokens
        self._thread = _ThreadState()
        export_run = getattr(sys, "_export_run", None)
        watch = export_run.watch if export_run else intercept
        self._undo = watch(self._time)

    def detach(self) -> None:
        self._undo()

    def _time(self, call: ModuleCall) -> Any:
        if self._thread.is_timing:  # It is an export within that call.
            return call.proceed()
        self.context.note_call()
        self._thread.is_timing = True
        try:
            output = call.proceed()
        finally:
            self._thread.is_timing = False
        tokens = tokens_of(output) if is_generate(call.module, call.method) else None
        with self._lock:
            self._calls += 1
            if tokens is not None:
                self._generated.append(hashlib.sha256(repr(tokens.tolist()).encode()).hexdigest()[:16])
            is_last = self._calls == self._last_call or self.context.is_due()
            if (is_last or self._calls <= _FIRST_CALLS) and torch.cuda.is_initialized():
                torch.cuda.synchronize()
            self._last_end_s = time.monotonic() - self.context.launched_s
            if self._calls <= _FIRST_CALLS:
                self._note_early_call()
        if is_last:
            self.context.stop()
        return output

    def _note_early_call(self) -> None:
        loading_s = sum(usage["apply_s"] for usage in _usages())
        if loading_s > self._loading_s:
            self._loading_s = loading_s
            self._last_loading_call = len(self._first_ends_s)
        self._first_ends_s.append(self._last_end_s)

    def finish(self) -> dict[str, Any] | None:
        if not self._calls:
            return None
        return {
            "calls": self._calls,
            "first_ends_s": self._first_ends_s,
            "last_loading_call": self._last_loading_call,
            "last_end_s": self._last_end_s,
            "generated": self._generated,
            "usages": _usages(),
        }


def _usages() -> list[dict[str, Any]]:
    """Returns what run.py has made of each export, if the script runs through it."""
    export_run = getattr(sys, "_export_run", None)
    if export_run is None:
        return []
    return list(export_run.summary().values())
