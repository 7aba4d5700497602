"""One experiment, resolved: all that a job needs to run it."""

from dataclasses import dataclass

from bench_runner.experiment.labels import benchmark_names
from bench_runner.experiment.tree import Tree


@dataclass(frozen=True)
class Experiment:
    signature: str
    config: Tree

    @property
    def benchmarks(self) -> list[str]:
        return benchmark_names(self.config)


@dataclass(frozen=True)
class Plan:
    """The experiments that one command asks for, in order. They agree on the sweep-wide keys."""

    experiments: list[Experiment]
    warnings: tuple[str, ...] = ()
    origins: tuple[int, ...] = ()  # for each experiment, the index of the stored config that it came from

    @property
    def options(self) -> Tree:
        return self.experiments[0].config
