"""Finds out whether a model's weights are trained ones."""

from bench_runner.core.columns import Figures
from bench_runner.protocol import Requests, Weights
from bench_runner.run.workers.factory import WorkerFactory


def examine_weights(factory: WorkerFactory) -> Figures:
    """Returns the model's facts, with `seeded_weights` if the user's own code builds it.

    That code runs with two seeds. Weights that it loads do not depend on the seed, and untrained ones do.
    """
    seed = factory.config.seed
    first = _weights_with_seed(factory, seed)
    if first["facts"]["weights"] != "factory":
        return first["facts"]
    second = _weights_with_seed(factory, (seed + 1) % 2**32)
    seeded = 0
    total = 0
    for name, (_, size) in first["digests"].items():
        total += size
        if second["digests"].get(name) != first["digests"][name]:
            seeded += size
    return first["facts"] | {"seeded_weights": seeded / max(1, total)}


def _weights_with_seed(factory: WorkerFactory, seed: int) -> Weights:
    config = factory.config.plain() | {"seed": seed}
    with factory.worker("its weights") as worker:
        return worker.call(Requests.weights, factory.build | {"config": config})
