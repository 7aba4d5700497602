"""Watching may slow a script whose steps take 10 ms by 3%."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from tests.bench.profiling.paired_loops import STEPS_IN_A_TURN

pytestmark = pytest.mark.benchmark
SECONDS = os.environ.get("WATCHED_SECONDS", "30")  # as `profile` watches by default
LOOPS = {
    "convolutions": "convolutions, inference",
    "small_layers": "hundreds of small layers, inference",
    "training": "training with a loader",
}


@pytest.mark.parametrize("loop", LOOPS)
def test_overhead(loop, row):
    command = [sys.executable, str(Path(__file__).with_name("paired_loops.py")), loop, SECONDS]
    times_s = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)
    plain_s = times_s["plain"]
    watched_s = times_s["watched"]
    typical = statistics.median(watched / plain for watched, plain in zip(watched_s, plain_s, strict=True)) - 1
    whole = sum(watched_s) / sum(plain_s) - 1
    what = f"Watching {LOOPS[loop]}, {statistics.median(plain_s) / STEPS_IN_A_TURN * 1000:.0f} ms a step"
    row(f"{what}: a typical step", f"{typical:+.1%}", "at most 3%", typical <= 0.03)
    row(f"{what}: all {sum(plain_s):.0f} s, with the inspected steps", f"{whole:+.1%}", "at most 3%", whole <= 0.03)
