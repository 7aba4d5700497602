"""`track` against demucs' own function, in turns."""

import random
import statistics
import time

import pytest
import torch

from bench_runner.benchmarks.benchmark import build_benchmark
from bench_runner.core import units
from bench_runner.devices.cpu import Cpu
from tests.harness import config_of

pytestmark = pytest.mark.benchmark


class Watch:
    """Times a call, and apart from that what it spends outside the model."""

    def __init__(self, module):
        module.register_forward_pre_hook(self._enter)
        module.register_forward_hook(self._leave)

    def _enter(self, module, inputs):
        self._samples += inputs[0].numel()
        self._inside_s -= time.perf_counter()

    def _leave(self, *_):
        self._inside_s += time.perf_counter()

    def __call__(self, function):
        self._samples, self._inside_s = 0, 0.0
        random.seed(0)
        start = time.perf_counter()
        function()
        seconds = time.perf_counter() - start
        return seconds, seconds - self._inside_s, self._samples


@pytest.mark.parametrize(("length", "turns"), [("5s", 8), ("50s", 2)])
def test_track_is_no_slower_than_apply_model(row, length, turns):
    """The model's own time drifts by more than the two differ, so the close comparison is of all the rest."""
    apply_model = pytest.importorskip("demucs.apply").apply_model
    config = config_of("model=htdemucs", "+model.kwargs.segment=2", "suite=track", f"suite.track.length={length}")
    with torch.enable_grad():
        track = build_benchmark("track", config, Cpu())
        module, watch = track.eager_module, Watch(track.eager_module)
        module.use_train_segment = True
        sides = [track.step, lambda: apply_model(module, track.mix[None])]
        watch(lambda: module(track.mix[None, :, :44100]))
        turns = [{side: watch(side) for side in sides[:: (-1) ** turn]} for turn in range(turns)]
    ratio = statistics.median(turn[sides[0]][0] / turn[sides[1]][0] for turn in turns)
    ours, theirs = (statistics.median(turn[side][1] for turn in turns) for side in sides)
    is_met = ratio <= 1.15 and ours <= theirs and turns[0][sides[0]][2] <= turns[0][sides[1]][2]
    measured = f"{ratio:.2f} of its time; outside the model {units.seconds(ours)} against {units.seconds(theirs)}"
    row(f"`track` on HTDemucs against `apply_model`, {length[:-1]} s", measured, "at most 1.15; less outside", is_met)
