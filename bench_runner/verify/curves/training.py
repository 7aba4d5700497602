"""Trains a benchmark in a worker for `verify.steps`, on batches and random numbers that the seed alone decides."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from bench_runner.benchmarks.benchmark import Benchmark
from bench_runner.benchmarks.pipeline import Pipeline
from bench_runner.benchmarks.train import Train
from bench_runner.models.state import seed_everything
from bench_runner.portable.arguments import tensors_within
from bench_runner.protocol import TrainingOrder
from bench_runner.verify.curves.curves import TrainingRun
from bench_runner.verify.curves.log import CurveLog, digest_of
from bench_runner.verify.curves.updates import UpdateWatch

_BATCHES = "its batches"
_REPORT_EVERY_S = 1.0


def train_with_curves(
    build: Callable[[], Benchmark], order: TrainingOrder, report: Callable[[str], None]
) -> TrainingRun:
    torch._inductor.config.fallback_random = True  # Or compiled code would draw other numbers than eager code does.
    watch = UpdateWatch({(step, optimizer) for step, optimizer in order["to_skip"]})
    with watch.watching():
        benchmark = build()
        assert isinstance(benchmark, Train)
        watch.log = log = CurveLog()
        start = reported_at = time.monotonic()
        for step in range(1, order["steps"] + 1):
            seed = (benchmark.config.input_seed + 2 * step) % 2**32
            seed_everything(seed)
            take_step = _next_step(benchmark, step, log)
            seed_everything(seed ^ 1)  # The model's numbers must not depend on how many the data drew.
            if order["redraws"]:
                torch.manual_seed(seed + order["replica"] * 2**24)
            log.note_loss(take_step())
            log.end_step()
            benchmark.device.synchronize()
            if time.monotonic() - start > (order["most_s"] or math.inf):
                break
            if time.monotonic() - reported_at > _REPORT_EVERY_S:
                report(f"step {step} of {order['steps']}")
                reported_at = time.monotonic()
    return replace(log.run(), overflowed=watch.overflowed)


def _next_step(benchmark: Train, step: int, log: CurveLog) -> Callable[[], Tensor]:
    """Fetches a step's batch, and returns the step."""
    if isinstance(benchmark, Pipeline):
        batch = benchmark.next_batch()
        log.note_data(_BATCHES, digest_of(tensors_within(batch)))
        return partial(benchmark.learn_from, batch)

    config = benchmark.config
    inputs = benchmark.inputs_of_call(step)
    # Weights in half precision take inputs in it, so only the baseline's own runs have digests to compare.
    if config.precision.weights == "fp32":
        log.note_data(_BATCHES, digest_of(inputs))
    sampler = benchmark.model.sampler
    target = None
    if sampler and sampler.rest and benchmark.workload.example.target is not None and not config.verify.input:
        target = sampler.target_for_call(step, config.input_seed)
    if target is not None:
        target = target.to(benchmark.device.torch_device)
    return partial(benchmark.learn, inputs, target)
