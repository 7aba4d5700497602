"""Model sources. The module named by `model.source` has a `build(config) -> Model`."""

import importlib

from bench_runner.experiment.model_config import ModelConfig
from bench_runner.models.model import Model


def build_model(config: ModelConfig) -> Model:
    model: Model = importlib.import_module(f"{__name__}.{config.source}").build(config)
    return model
