"""Chooses how the `generate` benchmark decodes."""

from bench_runner.benchmarks.benchmark import Benchmark, Setup
from bench_runner.benchmarks.generation.fixed import FixedGeneration
from bench_runner.benchmarks.generation.free import FreeGeneration


def build(setup: Setup) -> Benchmark:
    if setup.config.suite[setup.name].replays_calls:
        return FreeGeneration(setup)
    return FixedGeneration(setup)
