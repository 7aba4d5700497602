"""Builds the model of any source, and gives it its checkpoint's weights and its example.

A source's spec names a function from that spec to a `Model`. One that loads weights itself says so in the model's
`weights` fact.
"""

import dataclasses
from pathlib import Path

from bench_runner.config.registry import MODELS
from bench_runner.core.targets import is_saved_file
from bench_runner.models.checkpoints.loading import load_weights
from bench_runner.models.checkpoints.safe_pickle import read_checkpoint
from bench_runner.models.examples.function import FunctionExample
from bench_runner.models.examples.saved import SavedExample, read_example
from bench_runner.models.examples.source import ExampleSource
from bench_runner.models.imports.missing_packages import naming_missing_packages
from bench_runner.models.imports.source_files import defining_modules, hash_sources, recording_imports
from bench_runner.models.imports.user_code import import_target
from bench_runner.models.model import Model
from bench_runner.models.spec import ModelSpec, UsersModel


def build_model(config: ModelSpec) -> Model:
    """The model on the CPU, with its weights."""
    with recording_imports() as imported, naming_missing_packages(may_be_user_code=isinstance(config, UsersModel)):
        model: Model = MODELS.implementation(config.source)(config)
        for target in (config.loss, config.step):
            if target and ":" in target:
                import_target(target)  # here, so that its file is among the hashed ones
        if config.example:
            model = dataclasses.replace(model, example=_example_source(config.example, config.trusts_example))
    facts = {"weights": "random", "source_files": hash_sources(defining_modules(model.module), imported)}
    facts |= model.facts
    if config.checkpoint and facts["weights"] not in ("checkpoint", "partial"):
        checkpoint = read_checkpoint(Path(config.checkpoint), config.trust_checkpoint)
        loaded = load_weights(
            model.module, checkpoint, name=config.checkpoint, strict=config.strict, key=config.checkpoint_key
        )
        warnings = [*facts.get("warnings", ()), *loaded.get("warnings", ())]
        facts |= loaded | {"warnings": warnings}
    module = model.module
    if model.adapter:
        module = model.adapter(module)
    return dataclasses.replace(model, module=module, facts=facts, step=config.step or model.step)


def _example_source(example: str, is_trusted: bool) -> ExampleSource:
    if is_saved_file(example):
        return SavedExample(read_example(example, is_trusted))
    return FunctionExample(example)
