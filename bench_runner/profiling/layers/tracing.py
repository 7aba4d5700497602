"""Runs torch's profiler inside a script, quietly, and never at the same time as the script's own."""

import ctypes
import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch._C._profiler import ProfilerActivity, ProfilerConfig, ProfilerState, _ExperimentalConfig

from bench_runner.portable import switches
from bench_runner.portable.wrapping import replace, wholly_uncompiled

_LOG_LEVEL = "KINETO_LOG_LEVEL"
_ABOVE_EVERY_LEVEL = "6"


def start_trace(with_cuda: bool) -> None:
    """Begins to trace this thread's operators and their inputs, paused.

    `torch.profiler` would wait for the device, and build a Python object for each event.
    """
    config = ProfilerConfig(ProfilerState.KINETO, True, False, False, False, False, _ExperimentalConfig())
    activities = {ProfilerActivity.CPU}
    if with_cuda:
        activities.add(ProfilerActivity.CUDA)
    _protect_forked_children()
    has_log_level = _LOG_LEVEL in os.environ
    os.environ.setdefault(_LOG_LEVEL, _ABOVE_EVERY_LEVEL)  # Kineto reads it once, and else reports each start.
    try:
        torch._C._autograd._prepare_profiler(config, activities)
    finally:
        if not has_log_level:
            del os.environ[_LOG_LEVEL]
    torch._C._autograd._enable_profiler(config, activities)
    set_recording(False)


def set_recording(is_on: bool) -> None:
    """Pauses or resumes this thread's trace."""
    switch: Any = torch.autograd
    switch._enable_record_function(is_on)


def stop_trace() -> Any:
    set_recording(True)
    return torch._C._autograd._disable_profiler()


def is_traced() -> bool:
    """Returns whether any profiler traces this thread. Autograd's threads inherit that."""
    return torch._C._autograd._profiler_enabled()


def skip_exit_handlers() -> None:
    """Has the process end right after Python has, with its own exit code.

    Kineto's exit handler crashes if a trace was left running, and in a forked child it waits for a thread for ever.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # The last handler runs first, and is given the exit code.
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


@functools.cache
def _protect_forked_children() -> None:
    os.register_at_fork(after_in_child=skip_exit_handlers)


class ScriptsProfiler:
    """Knows whether the script uses torch's profiler, of which a process has only one."""

    def __init__(self, make_way: Callable[[], None], undoing: ExitStack) -> None:
        self.is_active = False
        self._make_way = make_way
        current = torch.autograd.profiler
        legacy = torch.autograd.profiler_legacy
        for owner, name, is_start in (
            (current, "_prepare_profiler", True),
            (current, "_enable_profiler", True),
            (current, "_disable_profiler", False),
            (legacy, "_enable_profiler_legacy", True),
            (legacy, "_disable_profiler_legacy", False),
        ):
            if hasattr(owner, name):
                replace(undoing, owner, name, self._noting(getattr(owner, name), is_start))

    def _noting(self, function: Callable[..., Any], is_start: bool) -> Callable[..., Any]:
        @wholly_uncompiled
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            self.is_active = is_start
            if is_start:
                self._make_way()
            return function(*args, **kwargs)

        return call


def fp32_types() -> dict[tuple[str, str], str]:
    """Returns the type that fp32 is computed in, by the kind of device and the family of product, where it differs."""
    types = {}
    for device in ("cpu", "cuda"):
        for name, precision in _fp32_precisions(device).items():
            family = name.partition(".")[2]
            if (device, precision) == ("cuda", "tf32"):
                types[device, family] = "tf32"
            elif (device, precision) == ("cpu", "bf16") and torch.ops.mkldnn._is_mkldnn_bf16_supported():
                types[device, family] = "bfloat16"
    return types


def _fp32_precisions(device: str) -> dict[str, str]:
    if hasattr(torch.backends, "fp32_precision"):
        return switches.fp32_precisions(device)
    in_cudnn = torch.backends.cudnn.allow_tf32  # before torch 2.9
    allowed = {"cuda.matmul": torch.backends.cuda.matmul.allow_tf32, "cudnn.conv": in_cudnn, "cudnn.rnn": in_cudnn}
    return {name: "tf32" for name, is_allowed in allowed.items() if is_allowed}
