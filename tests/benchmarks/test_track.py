import random
import statistics
import time

import pytest
import torch

from bench_runner.measure.cpu import Cpu
from bench_runner.models.sources import build_model
from bench_runner.suite import build_benchmark
from tests.harness import config_of

pytestmark = pytest.mark.benchmark


def timed(function):
    random.seed(0)
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def test_track_is_no_slower_than_apply_model():
    apply_model = pytest.importorskip("demucs.apply").apply_model
    config = config_of("model=htdemucs", "+model.kwargs.segment=2", "suite=track", "suite.track.length=5s")
    with torch.enable_grad():
        track, module = build_benchmark("track", config, Cpu()), build_model(config.model).module
        module.use_train_segment = True
        sides = [track.step, lambda: apply_model(module, track.mix[None])]
        ratios = []
        for turn in range(9):
            seconds = {side: timed(side) for side in sides[:: (-1) ** turn]}
            ratios.append(seconds[sides[0]] / seconds[sides[1]])
    ratio = statistics.median(ratios[1:])
    print(f"\ntrack takes {ratio:.3f} of apply_model's time (from {min(ratios[1:]):.2f} to {max(ratios[1:]):.2f})")
    assert ratio < 1.05  # The two run the same model on the same chunks, so this allows for noise.
