"""What the harness costs beside a model that costs next to nothing."""

import os
import pty
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.bench.targets.commands import BENCH_RUNNER, ENVIRONMENT, ONE_PROCESS, TINY, cost_of, median_of, run
from tests.harness import known, wait_until

pytestmark = pytest.mark.benchmark

COLD = """
import torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model(torch.ones(1, 4)).sum().backward()
optimizer.step()
"""


def test_each_further_experiment(row):
    cold_s = median_of(3, lambda: cost_of(sys.executable, "-c", COLD)).seconds
    row("A cold `python` that takes an optimizer step", f"{cold_s:.2f} s")
    for suite, name, most_s in (("inference", "inference", 0.05), ("default", "inference and train", 0.15)):
        one = median_of(3, lambda suite=suite: run(*TINY, f"suite={suite}"))
        many = run(*TINY, f"suite={suite}", "seed=range(200)")
        each_s = (many.seconds - one.seconds) / 199
        measured = f"{each_s:.3f} s, 1/{cold_s / each_s:.0f} of cold"
        row(
            f"Each further experiment of 200, {name}", measured, f"{most_s} s, 1/20", each_s <= min(most_s, cold_s / 20)
        )


def test_two_thousand_experiments(row):
    command, seen = [*BENCH_RUNNER, *TINY, "suite=inference", "seed=range(2000)"], {}
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as sweep:
        for line in sweep.stderr:
            if (done := re.match(rb"\[(200|1990)/", line)) and (process := psutil.Process(sweep.pid)):
                sizes = [one.memory_info().rss / 2**20 for one in (process, *process.children())]
                seen[int(done[1])] = (time.perf_counter(), *sizes[:2])
    assert sweep.returncode == 0
    seconds, supervisor, server = (late - early for early, late in zip(seen[200], seen[1990], strict=True))
    row("The same of 2,000, inference", f"{seconds / 1790:.3f} s", "0.15 s", seconds / 1790 <= 0.15)
    measured = f"{supervisor:+.1f} MiB on {seen[200][1]:.0f}; its fork server {server:+.1f} MiB"
    row("The supervisor's memory from the 200th to the last", measured, "flat: 2 MiB", max(supervisor, server) <= 2)


def drain(descriptor):
    with suppress(OSError):
        while os.read(descriptor, 4096):
            pass


def test_the_supervisor_sleeps(row):
    """On a terminal, where it also draws its bar."""
    screen, terminal = pty.openpty()
    threading.Thread(target=drain, args=(screen,), daemon=True).start()
    command = [*BENCH_RUNNER, *ONE_PROCESS, *known("Sleeps"), "suite=inference", "timing.iterations=1300"]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=terminal, stderr=terminal) as sweep:
        wait_until(lambda: any(Path().glob("outputs/xps/*/runs/*.log")))
        time.sleep(2)
        ours = [process := psutil.Process(sweep.pid), *process.children()]
        before = sum(sum(one.cpu_times()[:2]) for one in ours)
        time.sleep(20)
        share = (sum(sum(one.cpu_times()[:2]) for one in ours) - before) / 20
        assert not any(Path().glob("outputs/xps/*/runs/*.json"))
    os.close(terminal)
    assert sweep.returncode == 0
    row("Supervisor and fork server while a worker measures", f"{share:.2%} of a core", "under 1%", share < 0.01)
