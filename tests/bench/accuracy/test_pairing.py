"""How often the paired measurement is wrong. Each case takes about 6 minutes; TRIALS=10 shortens it."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy
import pytest

from bench_runner.analysis.verdict import Ratio
from bench_runner.measure.pairing import measure_pairs
from bench_runner.measure.subject import Site, Subject
from bench_runner.supervisor.process import Deadline
from tests.harness import ROOT, config_of

pytestmark = pytest.mark.benchmark

TRIALS = int(os.environ.get("TRIALS", 40))
MODEL = [
    "model=custom",
    f"model.target={ROOT}/tests/bench/accuracy/convolutions.py:Convolutions",
    "model.input=[1,16,8,8]",
]


@contextmanager
def neighbour(is_busy):
    with subprocess.Popen([sys.executable, "-c", f"while {is_busy}: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def trials(pool, extra_percent, threads, is_busy):
    configs = [config_of(*MODEL, f"+model.kwargs.extra={extra}", f"threads={threads}") for extra in (0, extra_percent)]
    ratios, durations = [], []
    with neighbour(is_busy):
        pool.wait_until_ready()
        for _ in range(TRIALS):
            site, start = Site(pool, "cpu", Path(os.devnull), Deadline(None)), time.monotonic()
            with Subject(configs[0], "inference", site) as a, Subject(configs[1], "inference", site) as b:
                pairing = measure_pairs(a, b, configs[0].timing)
            durations.append(time.monotonic() - start)
            ratios.append(Ratio.of_pairs(pairing.ratios))
    error = numpy.percentile([abs(ratio.estimate / (1 + extra_percent / 100) - 1) for ratio in ratios], 95)
    verdicts = [ratio.verdict for ratio in ratios]
    print(
        f"\nextra {extra_percent}%, threads={threads}, {'busy' if is_busy else 'idle'}: "
        f"{ {name: verdicts.count(name) for name in sorted(set(verdicts))} }, 95th-percentile error {error:.2%}, "
        f"step {numpy.median(pairing.seconds[0][0]) * 1e3:.1f} ms, "
        f"{numpy.median(durations):.1f} s a comparison and at most {max(durations):.1f} s"
    )
    return verdicts, error, durations


@pytest.mark.parametrize(("threads", "is_busy"), [(1, False), (1, True), (2, False)], ids=["idle", "busy", "threaded"])
def test_identical_programs(pool, threads, is_busy):
    verdicts, error, _ = trials(pool, 0, threads, is_busy)
    assert verdicts.count("faster") + verdicts.count("slower") <= 0.05 * TRIALS
    # With two threads the estimate has no target, but its interval must be wide enough to keep the verdict right.
    assert threads > 1 or error <= 0.015


@pytest.mark.parametrize(("percent", "threads"), [(3, 1), (1, 1), (3, 2)], ids=["three", "one", "threaded"])
def test_extra_work_is_found(pool, percent, threads):
    verdicts, _, durations = trials(pool, percent, threads, is_busy=False)
    assert "faster" not in verdicts
    if (percent, threads) == (3, 1):
        assert verdicts.count("slower") >= 0.9 * TRIALS and max(durations) <= 10
