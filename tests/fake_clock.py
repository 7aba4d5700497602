"""The known models and data sets, on a clock that moves only when they wait. Only a worker may import this.

Each thread has its own time, so waiting for another thread or process takes none.
"""

import os
import random
import sys
import threading
import time
from contextlib import nullcontext
from types import SimpleNamespace

import known_data
import known_models

from bench_runner.devices import run_queue
from bench_runner.devices.device import Device

assert "tests.fake_workers" not in sys.modules, "This clock would stay in the test's process. Use real workers."

_TICK_S = 1e-9  # of each reading, so that nothing takes no time at all
_PACE = 1 + random.Random(os.getpid()).uniform(0, 1e-5)  # A time has an interval only if processes differ.


class _Now(threading.local):
    seconds = 0.0


_now = _Now()


def spend(seconds):
    _now.seconds += seconds * _PACE


def read():
    spend(_TICK_S)
    return _now.seconds


time.perf_counter = read
run_queue._reader = lambda: nullcontext(dict)  # On this clock, nobody waits for a core.
Device.clock = property(lambda _: read, lambda *_: None)  # also of the device that is open already
known_models.wait = spend
known_data.time = SimpleNamespace(sleep=spend)


def __getattr__(name):
    return getattr(known_models if hasattr(known_models, name) else known_data, name)
