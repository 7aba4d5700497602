"""A past Demucs experiment, from the arguments that planning resolved."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from bench_runner.models.demucs_family import as_model, class_of, load_package_weights
from bench_runner.models.missing_packages import install_advice
from bench_runner.models.model import Model
from bench_runner.models.safe_pickle import read_checkpoint
from bench_runner.models.user_code import prefer_checkout
from bench_runner.specs.models import DoraModel


def build(config: DoraModel) -> Model:
    module, warnings = _module(config)
    facts: dict[str, Any] = {}
    if config.checkpoint:
        package = read_checkpoint(Path(config.checkpoint), config.trust_checkpoint)
        facts = load_package_weights(module, package, config)
    facts["warnings"] = [*warnings, *facts.get("warnings", ())]
    return replace(as_model(module, config.loss, config.training_length_s), facts=facts)


def _module(config: DoraModel) -> tuple[nn.Module, list[str]]:
    """From the checkout's code. The package stands in if that needs a library which is not to be had."""
    assert config.architecture is not None and config.arguments is not None
    if config.libraries:
        return class_of(config.architecture)(**config.arguments), []
    prefer_checkout(Path(config.root), "demucs")
    try:
        own = class_of(config.architecture)
    except Exception as error:
        if not (advice := install_advice(error)):  # a mistake in the checkout's own code
            raise
        _leave_checkout(Path(config.root))
        try:
            module = class_of(config.architecture)(**config.arguments)
        except (ImportError, TypeError):  # There is no package, or the checkout has arguments of its own.
            raise error from None
        return module, [
            "The model's code is the demucs package's, so changes to it in the checkout are not measured. "
            f"The checkout's does not import: {advice}"
        ]
    return own(**config.arguments), []


def _leave_checkout(root: Path) -> None:
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != root.resolve()]
    for name in [name for name in sys.modules if name.partition(".")[0] == "demucs"]:
        del sys.modules[name]
