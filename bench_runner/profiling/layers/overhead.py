"""Measures what tracing adds to a step, so that it is not taken for the script's own Python."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from bench_runner.profiling.layers import tracing
from bench_runner.profiling.layers.inspection import Inspection

_CALLS = 20
_ROUNDS = 3


@dataclass(frozen=True)
class Overhead:
    event_s: float = 0.0  # for each recorded operator
    mark_s: float = 0.0  # for each call of a layer


def measure_overhead() -> Overhead:
    """Takes some milliseconds, in a thread that is not being traced."""
    matrix = torch.zeros(2, 2, dtype=torch.float32, device="cpu")
    inspection = Inspection()

    def operate() -> None:
        torch.add(matrix, matrix.t())

    def mark() -> None:
        inspection.enter(inspection.outside)
        inspection.leave()

    plain_s = _time_s(operate)
    tracing.start_trace(with_cuda=False)
    try:
        tracing.set_recording(True)
        traced_s = _time_s(operate)
        mark_s = _time_s(mark)
    finally:
        trace = tracing.stop_trace()
    events = len(trace.events()) / (_CALLS * _ROUNDS) - 1
    return Overhead(max(0.0, traced_s - plain_s) / max(1.0, events), mark_s)


def _time_s(function: Callable[[], None]) -> float:
    times_s = []
    for _ in range(_ROUNDS):
        start_s = time.perf_counter()
        for _ in range(_CALLS):
            function()
        times_s.append(time.perf_counter() - start_s)
    return min(times_s) / _CALLS
