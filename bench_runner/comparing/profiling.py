"""Profiles the two sides of a regression in interleaved rounds."""

import time

from bench_runner.protocol import Costs, Requests
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.timing.pairing import in_turn

_BUDGET_S = 3.0
_TURN_S = 0.01
_LEAST_ROUNDS = 3
_MOST_ROUNDS = 15
_MOST_STEPS = 10
_PURPOSE = "what accounts for it"


def interleaved_profiles(
    a: WorkerFactory, b: WorkerFactory, step_s: float | None, is_uneven: bool
) -> list[tuple[Costs, Costs]]:
    """Returns A's and B's costs in each round. Raises WorkerFailed.

    With no `step_s`, only memory is in question, and one round shows that. If only some steps are slow (`is_uneven`),
    each turn takes enough steps to hold one.
    """
    steps = min(_MOST_STEPS, max(1, round(_TURN_S / (step_s or 1))))
    if is_uneven:
        steps = _MOST_STEPS
    most_rounds = _MOST_ROUNDS if step_s else 1
    load = a.load_now() or b.load_now()
    with a.worker(_PURPOSE, load=load) as worker_a, b.worker(_PURPOSE, load=load) as worker_b:
        workers = (worker_a, worker_b)
        for worker, factory in zip(workers, (a, b), strict=True):
            settling_steps = worker.call(Requests.prepare, factory.build)["settling_steps"]
            worker.call(Requests.sample, count=settling_steps)
            worker.call(Requests.costs, steps=1)  # A profiler's first use is slow.
        rounds: list[tuple[Costs, Costs]] = []
        core = None
        end = time.monotonic() + _BUDGET_S
        while len(rounds) < most_rounds and (len(rounds) < _LEAST_ROUNDS or time.monotonic() < end):
            costs = {}
            for side in in_turn(len(rounds)):
                core = workers[side].call(Requests.turn, [], core)["core"]
                costs[side] = workers[side].call(Requests.costs, steps=steps)
            rounds.append((costs[0], costs[1]))
        return rounds
