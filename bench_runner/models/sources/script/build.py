"""Builds the model of a recording."""

from pathlib import Path

import torch

from bench_runner.config.recording_file import module_path, read_facts
from bench_runner.models.model import Model
from bench_runner.models.sources.script.calls import RecordedCalls
from bench_runner.models.sources.script.generation import tokenizer_folder
from bench_runner.models.sources.script.loading import load_saved, remove_users_hooks, undo_channels_last
from bench_runner.models.sources.script.spec import ScriptModel
from bench_runner.models.tasks import Generic
from bench_runner.portable.precision import weights_to


def build(config: ScriptModel) -> Model:
    path = Path(config.recording)
    facts = read_facts(path)
    saved = load_saved(module_path(path, facts))
    module = saved.module.cpu()
    weights_to(module, torch.float32)
    undo_channels_last(module)
    if not facts.keeps_hooks:
        remove_users_hooks(module)
    if facts.generation and facts.generation.is_from_folder:
        vars(module)["name_or_path"] = str(tokenizer_folder(path))
    weights = "checkpoint"
    if config.checkpoint:  # which has yet to be loaded
        weights = "factory"
    elif facts.has_unseeded_weights:
        weights = "random"
    return Model(
        module,
        Generic(config.loss),
        inputs=(),
        example=RecordedCalls(path, facts, saved.form),
        facts={"weights": weights, "source_files": {}, "warnings": facts.warnings},
    )
