"""Optimize modes. The module named by `optimize.mode` has a class `Mode`, derived from the eager one."""

import importlib

from bench_runner.experiment.config import Config
from bench_runner.models.optimize import eager


def mode_for(config: Config, device_type: str) -> eager.Mode:
    module = importlib.import_module(f"{__name__}.{config.optimize.mode}")
    mode: eager.Mode = module.Mode(config, device_type)
    return mode
