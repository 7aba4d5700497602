"""Measures what the exchange of gradients costs a training step on several ranks."""

import math
import statistics

from bench_runner.protocol import Requests
from bench_runner.run.workers.client import Client
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.timing.process import prepare, warm_up

# Without the exchange nothing keeps the ranks in step, so a block must outlast the scheduler's time slices.
_BLOCK_S = 0.1
_LEAST_TURNS = 3
_MOST_TURNS = 15


def communication_share(factory: WorkerFactory, step_s: float, most_steps: int) -> float | None:
    """Returns the share of a step that goes away without the exchange, or None if the benchmark cannot leave it out.

    The same ranks take blocks of at most `most_steps` with and without it, in turns. What the backward pass or a
    slow loader hides is no cost, and waiting for a slower rank in each step is one.
    """
    timing = factory.config.timing
    with factory.worker("communication") as worker:
        prepared = prepare(factory, worker, {})
        warm_up(worker, prepared, timing)
        if not worker.call(Requests.exchange_gradients, enabled=False):
            return None
        worker.call(Requests.sample, count=max(1, prepared["settling_steps"]))  # A compiled model may compile again.

        round_size = prepared["work_sizes"]["round"]
        steps = round_size * math.ceil(min(_BLOCK_S / step_s, most_steps) / round_size)
        affordable_turns = int(timing.budget_s / 2 / (2 * steps * step_s))
        ratios = []
        for turn in range(max(_LEAST_TURNS, min(affordable_turns, _MOST_TURNS))):
            order = (True, False) if turn % 2 else (False, True)
            seconds = {exchanges: _time_block(worker, steps, exchanges) for exchanges in order}
            ratios.append(seconds[False] / seconds[True])
    return max(0.0, 1 - statistics.median(ratios))


def _time_block(worker: Client, steps: int, exchanges: bool) -> float:
    """Returns the slowest rank's seconds for that many steps, once a loader's queue has drained."""
    worker.call(Requests.exchange_gradients, enabled=exchanges)
    worker.call(Requests.settle)
    return sum(worker.call(Requests.sample, count=steps)["seconds"]["step"])
