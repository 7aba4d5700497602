"""A sampling profiler in a thread of its own. It takes no signal, since the script may use any."""

import _thread
import ctypes
import os
import random
import struct
import sys
import time
from collections.abc import Callable
from types import FrameType

# A sample takes about 0.2 ms from the script. The period grows, so that a short script still gets some hundreds.
_SHORTEST_PERIOD_S = 0.003
_LONGEST_PERIOD_S = 0.050
_GROWTH = 1.008
_PERIOD_FOR_PHASES_S = 0.008  # while a phase is known only from samples
_SAMPLES_FOR_PHASES = 600  # in the time so far, at the present period
_SWITCH_INTERVAL_S = 0.0002
_SAMPLES_TO_TELL_THREADS = 5
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
_TURN_NS = 100_000

# Is given each thread's frame, and the seconds that they stand for. Returns whether a phase rests on this sample.
TakeSample = Callable[[dict[int, FrameType], float], bool]


class Sampler:
    """Python hands its lock to a waiting thread only after 5 ms, or when an operator releases it.

    Samples would then miss short stretches of plain Python. So the sampler shortens that interval, unless several of
    the script's threads are at work, whose turns that would change.
    """

    def __init__(self, take_sample: TakeSample) -> None:
        self._take_sample = take_sample
        self._random = random.Random(0)
        self._is_running = False
        self._original_interval_s: float | None = None
        self._positions: dict[int, tuple[int, int]] = {}
        self._contended_samples = 0
        self.fault: BaseException | None = None

    def start(self) -> None:
        self._is_running = True
        self._original_interval_s = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        _thread.start_new_thread(self._run, ())  # `threading` would list it among the script's.

    def stop(self) -> None:
        self._is_running = False
        self._restore_interval()

    def _run(self) -> None:
        period_s = _SHORTEST_PERIOD_S
        start_s = last_s = time.perf_counter()
        try:
            _ask_for_short_turns()
            while self._is_running:
                # A fixed period could keep pace with the script's steps.
                time.sleep(period_s * self._random.uniform(0.5, 1.5))
                now_s = time.perf_counter()
                period_s = min(period_s * _GROWTH, _LONGEST_PERIOD_S)
                if self._is_running and self._sample(now_s - last_s):
                    period_s = min(period_s, max(_PERIOD_FOR_PHASES_S, (now_s - start_s) / _SAMPLES_FOR_PHASES))
                last_s = now_s
        except Exception as error:
            self.fault = error

    def _sample(self, seconds: float) -> bool:
        frames = sys._current_frames()
        del frames[_thread.get_ident()]
        if self._original_interval_s is not None and len(frames) > 1:
            self._watch_for_contention(frames)
        return self._take_sample(frames, seconds)

    def _watch_for_contention(self, frames: dict[int, FrameType]) -> None:
        positions = {thread: (id(frame.f_code), frame.f_lasti) for thread, frame in frames.items()}
        moved = [thread for thread, position in positions.items() if self._positions.get(thread, position) != position]
        self._positions = positions
        if len(moved) > 1:
            self._contended_samples += 1
        if self._contended_samples >= _SAMPLES_TO_TELL_THREADS:
            self._restore_interval()

    def _restore_interval(self) -> None:
        is_ours = abs(sys.getswitchinterval() - _SWITCH_INTERVAL_S) < 2e-6
        if self._original_interval_s is not None and is_ours:
            sys.setswitchinterval(self._original_interval_s)
        self._original_interval_s = None


def _ask_for_short_turns() -> None:
    """Has Linux (from 6.12) wake this thread at once on a busy core, and not only when the script next sleeps."""
    number = _SCHED_SETATTR.get(os.uname().machine)
    if sys.platform != "linux" or number is None or os.sched_getscheduler(0) != os.SCHED_OTHER:
        return
    layout = struct.Struct("IIQiIQQQ")  # size, policy, flags, nice, priority, runtime, deadline, period
    attributes = layout.pack(layout.size, os.SCHED_OTHER, 0, os.nice(0), 0, _TURN_NS, 0, 0)
    ctypes.CDLL(None).syscall(number, 0, attributes, 0)
