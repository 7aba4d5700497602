"""Runs one side of an export's folder as a benchmark, so that it is verified and paired like any other."""

from bench_runner.benchmarks.benchmark import Benchmark, Setup
from bench_runner.exporting.generation_side import ExportedGeneration
from bench_runner.exporting.inference_side import ExportedInference, ExportedReplay
from bench_runner.exporting.training_side import ExportedTraining
from bench_runner.protocol import ExportSide


def open_side(setup: Setup, side: ExportSide) -> Benchmark:
    """Returns the benchmark that runs this side of a folder."""
    options = setup.config.suite[setup.name]
    if options.is_training:
        return ExportedTraining(setup, side)
    if options.generates:
        return ExportedGeneration(setup, side)
    if options.replays_calls and not setup.verifying:
        return ExportedReplay(setup, side)
    return ExportedInference(setup, side)
