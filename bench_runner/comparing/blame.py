"""Profiles the two sides of a regression in turns."""

import time
from contextlib import ExitStack

from bench_runner.protocol import Costs, Requests
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.timing.pairing import in_turn

_ALLOWED_S, _TURN_S = 3.0, 0.01
_LEAST_ROUNDS, _MOST_ROUNDS, _MOST_STEPS = 3, 15, 10


def profiles_in_turns(
    a: WorkerFactory, b: WorkerFactory, step_s: float | None, is_uneven: bool
) -> list[tuple[Costs, Costs]]:
    """If only some steps are slow, each turn takes enough to hold one. Raises WorkerFailed.

    With no `step_s`, only memory is in question, and one round shows that.
    """
    steps = _MOST_STEPS if is_uneven else min(_MOST_STEPS, max(1, round(_TURN_S / (step_s or 1))))
    least, most = (_LEAST_ROUNDS, _MOST_ROUNDS) if step_s else (1, 1)
    with ExitStack() as stack:
        load, core = a.load_now() or b.load_now(), None
        workers = [stack.enter_context(subject.worker("what accounts for it", load=load)) for subject in (a, b)]
        for worker, subject in zip(workers, (a, b), strict=True):
            worker.call(Requests.sample, count=worker.call(Requests.prepare, subject.build)["settling_steps"])
            worker.call(Requests.costs, steps=1)  # A profiler's first use is slow.
        rounds: list[tuple[Costs, Costs]] = []
        end = time.monotonic() + _ALLOWED_S
        while len(rounds) < least or (len(rounds) < most and time.monotonic() < end):
            costs = {}
            for side in in_turn(len(rounds)):
                core = workers[side].call(Requests.turn, [], core)["core"]
                costs[side] = workers[side].call(Requests.costs, steps=steps)
            rounds.append((costs[0], costs[1]))
        return rounds
