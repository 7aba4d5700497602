"""Runs a benchmark in the test's own process, to look at its tensors."""

import random

import torch

from bench_runner.benchmarks.benchmark import build_benchmark
from bench_runner.devices.cpu import Cpu
from tests.harness import config_of


def separate(*overrides):
    """The config, a track and its stems. Leaves `random` ready to give apply_model the same shifts."""
    config = config_of("suite=track", *overrides)
    with torch.enable_grad():
        track = build_benchmark("track", config, Cpu())
        track.step()
    random.seed(config.seed)
    return config, track.mix, track.output


def built(benchmark, *overrides):
    with torch.enable_grad():
        return build_benchmark(benchmark, config_of(f"suite={benchmark}", *overrides), Cpu())


def first_batches(count, *overrides):
    """As the model gets them."""
    feed = built("loader", *overrides).feed
    batches = [feed.placed(feed.next()) for _ in range(count)]
    feed.stop()
    return [(feed.as_floats(images), targets.long()) for images, targets in batches]
