"""Times whole commands, from the outside."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.harness import ROOT, known

BENCH_RUNNER = [sys.executable, "-m", "bench_runner"]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}
ONE_PROCESS = ["-m", "device=cpu", "timing.processes=1", "timing.warmup=5", "timing.iterations=20"]
TINY = [*ONE_PROCESS, *known("linear", size=4)]

# A child's peak starts from its parent's size, so the parent must be small, and not pytest with torch.
_TIMER = """
import resource, subprocess, sys, time
start = time.perf_counter()
code = subprocess.call(sys.argv[1:])
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=open("cost", "w"))
sys.exit(code)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mib: float
    out: str

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.peak_mib:,.0f} MiB"


def cost_of(*command, env=ENVIRONMENT):
    done = subprocess.run([sys.executable, "-c", _TIMER, *map(str, command)], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    seconds, peak = map(float, Path("cost").read_text().split())
    return Cost(seconds, peak / (2**20 if sys.platform == "darwin" else 2**10), done.stdout)


def run(*words):
    return cost_of(*BENCH_RUNNER, *words)


def median_of(count, measure):
    return sorted((measure() for _ in range(count)), key=lambda cost: cost.seconds)[count // 2]


def growth(row, what, small, large):
    """Ten times the work may take twelve times as long, which allows for the machine's drift."""
    times, memory = large.seconds / small.seconds, large.peak_mib / small.peak_mib
    measured = f"{large}: {times:.1f} and {memory:.1f} times as much"
    row(what, measured, "grows no faster than the work", times <= 12 and memory <= 10)
