"""Writes an export's own side in the test's process, with no measurement and no proof, and imports its model.py."""

import importlib.util
import tempfile
from functools import partial
from pathlib import Path

import torch

from bench_runner.benchmarks.benchmark import build_benchmark
from bench_runner.devices.cpu import Cpu
from bench_runner.exporting.finishing import finish
from bench_runner.exporting.writer import write_side
from bench_runner.protocol import ExportOrder
from tests.harness import config_of


def written(folder, *overrides):
    config = config_of(*overrides)
    (benchmark,) = config.suite
    folder = Path(folder).absolute()
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, torch.enable_grad():
        build = partial(build_benchmark, benchmark, config, Cpu(), is_for_export=True, cache_dir=Path(scratch))
        # As another model than the reference, it keeps the weights that it was built with.
        order = ExportOrder(
            folder=str(folder),
            side="export",
            is_other_model=True,
            shares_weights=False,
            samples="",
            keeps_samples=False,
            generates=config.suite[benchmark].generates,
        )
        write_side(build, Path(scratch), order)
    finish(folder)
    spec = importlib.util.spec_from_file_location("model", folder / "model.py")
    model = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(model)
    return model
