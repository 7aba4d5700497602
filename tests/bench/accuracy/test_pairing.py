"""How often the paired measurement is wrong. Each case takes 5 to 10 minutes; TRIALS=10 shortens it."""

import os
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy
import pytest

from bench_runner.run.workers.factory import RunContext, WorkerFactory
from bench_runner.run.workers.process import Deadline
from bench_runner.timing.pairing import measure_pairs
from bench_runner.timing.sequential import StoppingRule
from tests.bench.accuracy.neighbour import neighbour
from tests.harness import ROOT, config_of

pytestmark = pytest.mark.benchmark

TRIALS = int(os.environ.get("TRIALS", 40))
SIMULATIONS, SIMULATED_PAIRS = 25 * TRIALS, 40
MODEL = [
    "model=custom",
    f"model.target={ROOT}/tests/bench/accuracy/convolutions.py:Convolutions",
    "model.input=[1,16,8,8]",
]


def trials(pool, extra_percent, threads, is_busy, budget_s):
    own = [*MODEL, f"threads={threads}", f"timing.budget_s={budget_s}"]
    configs = [config_of(*own, f"+model.kwargs.extra={extra}") for extra in (0, extra_percent)]
    pairings, durations = [], []
    with neighbour(is_busy):
        pool.wait_until_ready()
        for _ in range(TRIALS):
            site, start = RunContext(pool, "cpu", Path(os.devnull), Deadline(None)), time.monotonic()
            with WorkerFactory(configs[0], "inference", site) as a, WorkerFactory(configs[1], "inference", site) as b:
                pairings.append(measure_pairs(a, b, configs[0].timing))
            durations.append(time.monotonic() - start)
    error = numpy.percentile([abs(one.ratio.estimate / (1 + extra_percent / 100) - 1) for one in pairings], 95)
    verdicts = Counter(one.ratio.verdict for one in pairings)
    times = f"median {numpy.median(durations):.1f} s, longest {max(durations):.1f} s"
    return verdicts, pairings, durations, f"{dict(verdicts)}; 95th-percentile error {error:.1%}; {times}"


def simulated_errors(pairs):
    """Stretches of the recorded pairs. In each, which side is A is drawn anew, so that none truly differs."""
    rng, question, errors = numpy.random.default_rng(0), StoppingRule(), 0
    for _ in range(SIMULATIONS):
        first, signs = rng.integers(len(pairs)), rng.choice([-1, 1], SIMULATED_PAIRS).tolist()
        stretch = (pairs[(first + number) % len(pairs)] for number in range(SIMULATED_PAIRS))
        drawn = [
            replace(one, typical=one.typical**sign, total=one.total**sign)
            for one, sign in zip(stretch, signs, strict=True)
        ]
        answers = (question.early_answer(drawn[:count], 0.02) for count in range(SIMULATED_PAIRS))
        errors += (next(filter(None, answers), None) or question.last_answer(drawn)).verdict in ("faster", "slower")
    return errors


@pytest.mark.parametrize("is_busy", [False, True], ids=["idle", "busy"])
@pytest.mark.parametrize("threads", [1, 2])
def test_identical_programs(pool, row, threads, is_busy):
    verdicts, pairings, _, text = trials(pool, 0, threads, is_busy, budget_s=10)
    case, wrong = f"threads={threads}, {'busy' if is_busy else 'idle'}", verdicts["faster"] + verdicts["slower"]
    row(f"Identical programs called different, {case}", f"{wrong} of {TRIALS}: {text}", "5%", wrong <= 0.05 * TRIALS)
    errors = simulated_errors([pair for one in pairings for pair in one.pairs])
    row("The same, simulated on that noise", f"{errors} of {SIMULATIONS}", "1%", errors <= 0.01 * SIMULATIONS)


@pytest.mark.parametrize(
    ("percent", "threads", "budget_s"), [(1, 1, 20), (3, 2, 60), (30, 2, 10)], ids=["one", "three", "thirty"]
)
def test_extra_work_is_found(pool, row, percent, threads, budget_s):
    verdicts, pairings, durations, text = trials(pool, percent, threads, False, budget_s)
    found = sum(one.ratio.verdict == "slower" and s <= budget_s for one, s in zip(pairings, durations, strict=True))
    is_met = found >= 0.9 * TRIALS and not verdicts["faster"]
    row(f"{percent}% found within {budget_s} s, threads={threads}", f"{found} of {TRIALS}: {text}", "90%", is_met)
