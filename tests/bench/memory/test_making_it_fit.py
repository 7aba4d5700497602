"""A batch beyond the limit, a track of two hours, and a model that would fill the machine."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import numpy
import psutil
import pytest

from bench_runner.core import units
from tests.exporting.folders import BRIEFLY
from tests.harness import QUICK, column, hungry

pytestmark = pytest.mark.benchmark
SEPARATOR = ["model=waveunet", "model.width=4", "model.depth=3", "model.lstm_layers=0", "suite=track", "chunk_size=8s"]


def test_a_batch_of_three_times_the_limit(cli, sweep, row):
    model = ["model=hf", "model.name=sentence-transformers/all-MiniLM-L6-v2", "chunk_size=128", "batch_size=32"]
    model += ["suite=train", "device=cpu"]
    (plain,) = sweep(*model, "threads=auto")
    limit = plain["peak_memory_bytes"] // 3
    options = [f"--max-memory={limit}B", "--out=out", "--format=json"]
    answer = json.loads(cli("tune", *model, "precision=fp32", "optimize=default", "threads=2", *BRIEFLY, *options).out)
    best = answer["best"]
    (setting,) = (point["setting"] for point in answer["front"] if point["signature"] == best["signature"])
    sizes = f"{units.size(plain['peak_memory_bytes'])} to {units.size(best['peak_memory_bytes'])}"
    row(f"MiniLM: {setting}", sizes, units.size(limit), best["peak_memory_bytes"] <= limit)
    error = f"{best['relative_error']:.1e}, {best['verification']}"
    row(
        "Its gradients' error",
        error,
        "1e-4",
        best["relative_error"] < 1e-4 and best["batch_size"] == plain["batch_size"],
    )
    assert answer["export"]["relative_error"] < 1e-4


def test_two_hours_stream_in_the_memory_of_twelve_minutes(cli, sweep, row):
    soundfile = pytest.importorskip("soundfile")
    rows = sweep(
        *SEPARATOR, "threads=auto", "timing.iterations=1", "suite.track.stream=true", "suite.track.length=720s,7200s"
    )
    (whole,) = sweep(*SEPARATOR, "threads=auto", "timing.iterations=1", "suite.track.length=720s")
    row("12 minutes as a whole track, on the host", units.size(whole["host_memory_bytes"]))
    compare(row, "`suite.track.stream=true`", *column(rows, "host_memory_bytes"))

    cli("export", sweep(*SEPARATOR, "threads=auto")[0]["signature"], "--out=out", "timing.processes=1")
    peaks = []
    for minutes in (12, 120):
        with soundfile.SoundFile("song.wav", "w", 48000, 1, "PCM_16") as file:
            for minute in range(minutes):
                file.write(numpy.random.default_rng(minute).uniform(-0.1, 0.1, 60 * 48000))
        # A fresh parent, since a child's peak starts at its parent's.
        script = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        script += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        said = subprocess.check_output(
            [sys.executable, "-c", script, sys.executable, "out/model.py", "song.wav", "stems"]
        )
        peaks.append(1024 * int(said.split()[-1]))
        for stem in Path("stems").iterdir():
            assert soundfile.info(stem).frames == minutes * 60 * 48000
            stem.unlink()
    Path("song.wav").unlink()
    compare(row, "An export, from a mono file at 48 kHz", *peaks)


def compare(row, what, short, long):
    text = f"{units.size(long)} against {units.size(short)}: {long / short:.2f}"
    row(f"{what}: 2 hours against 12 minutes", text, "1.15", long <= 1.15 * short)


@pytest.mark.parametrize("where", ["in_constructor=false", "in_constructor=true"])
def test_a_model_that_allocates_without_end(sweep, row, where):
    least, done = [psutil.virtual_memory().available], threading.Event()

    def watch():
        while not done.wait(0.01):
            least.append(psutil.virtual_memory().available)

    threading.Thread(target=watch).start()
    rows = sweep(*QUICK, *hungry("Hoards", mib="null,8"), f"+model.kwargs.{where}", "suite=inference")
    done.set()
    text = f"{rows[0]['status']}, with {units.size(min(least))} still free"
    row(f"Without end, {where}", text, "oom", column(rows, "status") == ["oom", "ok"])
