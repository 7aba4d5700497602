"""Model sources. A source's spec names a function from that spec to a `Model`.

A source that loads weights itself says so in the model's `weights` fact.
"""

import dataclasses
import sys
from pathlib import Path

from bench_runner.models.checkpoint import load_weights
from bench_runner.models.missing_packages import naming_missing_packages
from bench_runner.models.model import Model
from bench_runner.models.safe_pickle import read_checkpoint
from bench_runner.models.source_files import defining_modules, hash_sources
from bench_runner.models.user_code import import_target
from bench_runner.specs.models import ModelSpec
from bench_runner.specs.registry import MODELS


def build_model(config: ModelSpec) -> Model:
    """The model on the CPU, with its weights."""
    before = dict(sys.modules)
    with naming_missing_packages(may_be_own=config.source == "custom"):
        model: Model = MODELS.implementation(config.source)(config)
        if config.loss and ":" in config.loss:
            import_target(config.loss)
    imported = [name for name, module in list(sys.modules.items()) if before.get(name) is not module]
    facts = {"weights": "random", "source_files": hash_sources(defining_modules(model.module), imported)}
    facts |= model.facts
    if config.checkpoint and facts["weights"] not in ("checkpoint", "partial"):
        checkpoint = read_checkpoint(Path(config.checkpoint), config.trust_checkpoint)
        loaded = load_weights(model.module, checkpoint, config.checkpoint, config.strict, config.checkpoint_key)
        facts |= loaded | {"warnings": [*facts.get("warnings", ()), *loaded.get("warnings", ())]}
    module = model.adapter(model.module) if model.adapter else model.module
    return dataclasses.replace(model, module=module, facts=facts)
