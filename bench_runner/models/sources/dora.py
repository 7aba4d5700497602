"""A past Demucs experiment, from the arguments that planning resolved."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from bench_runner.experiment.model_config import DoraModel
from bench_runner.models.demucs_family import as_model, class_of, load_package_weights
from bench_runner.models.model import Model
from bench_runner.models.safe_pickle import read_checkpoint
from bench_runner.models.user_code import prefer_checkout


def build(config: DoraModel) -> Model:
    assert config.architecture is not None and config.arguments is not None
    if not config.libraries:
        prefer_checkout(Path(config.root), "demucs")
    module = class_of(config.architecture)(**config.arguments)
    facts: dict[str, Any] = {}
    if config.checkpoint:
        package = read_checkpoint(Path(config.checkpoint), config.trust_checkpoint)
        facts = load_package_weights(module, package, config.checkpoint, config.strict)
    return replace(as_model(module, config.loss, config.training_length_s), facts=facts)
