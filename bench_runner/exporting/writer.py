"""Writes one side of an export, in a worker."""

from collections.abc import Callable
from pathlib import Path

from bench_runner.benchmarks.benchmark import Benchmark, WeightLoader
from bench_runner.exporting.generation_writer import GenerationWriter
from bench_runner.exporting.side_writer import SideWriter
from bench_runner.protocol import ExportOrder, SideSummary
from bench_runner.verify.trials import CheckRequests


def write_side(build: Callable[[WeightLoader], Benchmark], weights_folder: Path, order: ExportOrder) -> SideSummary:
    """Builds the benchmark as its measurement did, and saves its programs.

    `weights_folder` carries the reference's weights to the other sides.
    """
    writer = GenerationWriter(order) if order.get("generates") else SideWriter(order)
    benchmark = CheckRequests(build, weights_folder).with_shared_weights(writer.add_module, order)
    for source in benchmark.program_sources:
        writer.add_program(benchmark, source)
    return writer.finish(benchmark)
