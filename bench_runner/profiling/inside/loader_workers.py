"""Samples where a loader's forked workers spend the time in which they make batches."""

import _thread
import functools
import json
import os
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from torch.utils.data._utils import worker

from bench_runner.portable.wrapping import replace
from bench_runner.profiling.inside.sampler import Sampler
from bench_runner.profiling.inside.stacks import Stack, StackReader

_SAVING_PERIOD_S = 0.5  # A worker may be killed at any time.
_MOST_FILES = 32


def sample_workers(undoing: ExitStack, folder: Path) -> None:
    """Has the first worker of each loader write its samples into the folder."""
    original = worker._worker_loop
    script = os.getpid()

    @functools.wraps(original)
    def worker_loop(*args: Any, **kwargs: Any) -> None:
        if len(_files(folder, script)) >= _MOST_FILES:
            return original(*args, **kwargs)
        samples = _WorkerSamples(folder / f"worker-{script}-{os.getpid()}.json")
        try:
            return original(*args, **kwargs)
        finally:
            samples.finish()

    replace(undoing, worker, "_worker_loop", worker_loop)


def read_worker_samples(folder: Path) -> list[dict[str, Any]]:
    return [sample for file in _files(folder, os.getpid()) for sample in json.loads(file.read_text())]


def _files(folder: Path, script: int) -> list[Path]:
    return list(folder.glob(f"worker-{script}-*.json"))


class _WorkerSamples:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._thread = _thread.get_ident()
        self._reader = StackReader()
        self._seconds: defaultdict[Stack, float] = defaultdict(float)
        self._saved_s = time.monotonic()
        self._sampler = Sampler(self._take_sample)
        self._sampler.start()

    def finish(self) -> None:
        self._sampler.stop()
        self._save()

    def _take_sample(self, frames: dict[int, FrameType], seconds: float) -> bool:
        info = worker.get_worker_info()
        if info is not None and info.id > 0:
            self._sampler.stop()
        elif _is_fetching(frames[self._thread]):
            self._seconds[self._reader.read(frames[self._thread], is_in_gap=False)] += seconds
        if time.monotonic() > self._saved_s + _SAVING_PERIOD_S:
            self._save()
        return False

    def _save(self) -> None:
        self._saved_s = time.monotonic()
        samples = [stack.to_json() | {"time_s": seconds} for stack, seconds in list(self._seconds.items())]
        if not samples:
            return
        unfinished = self._file.with_suffix(f".{_thread.get_ident()}")
        with suppress(OSError):
            unfinished.write_text(json.dumps(samples))
            unfinished.replace(self._file)


def _is_fetching(frame: FrameType | None) -> bool:
    while frame is not None:
        if frame.f_code.co_filename.endswith("_utils/fetch.py"):
            return True
        frame = frame.f_back
    return False
