"""Finds out whether a model's weights are trained ones."""

from bench_runner.core.columns import Figures
from bench_runner.protocol import Requests
from bench_runner.run.workers.factory import WorkerFactory


def examine_weights(subject: WorkerFactory) -> Figures:
    """The model's facts. The user's own builder runs with two seeds, on which loaded weights do not depend."""
    config, builds = subject.config, []
    for seed in (config.seed, (config.seed + 1) % 2**32):
        with subject.worker("its weights") as worker:
            builds.append(worker.call(Requests.weights, subject.build | {"config": config.plain() | {"seed": seed}}))
        if builds[0]["facts"]["weights"] != "factory":
            return builds[0]["facts"]
    first, second = (build["digests"] for build in builds)
    seeded = sum(own[1] for name, own in first.items() if second.get(name) != own)
    return builds[0]["facts"] | {"seeded_weights": seeded / max(1, sum(size for _, size in first.values()))}
