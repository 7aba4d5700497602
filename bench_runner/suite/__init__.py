"""Benchmarks. The module named by a section of `suite` has a `build(config, device, verifying) -> Benchmark`."""

import importlib

from bench_runner.experiment.config import Config
from bench_runner.measure.device import Device
from bench_runner.suite.benchmark import Benchmark, Preparation


def build_benchmark(name: str, config: Config, device: Device, verifying: Preparation | None = None) -> Benchmark:
    benchmark: Benchmark = importlib.import_module(f"{__name__}.{name}").build(config, device, verifying)
    return benchmark
