"""Builds a model of the demucs package: fresh, from one of its `.th` packages, or by its pretrained name."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from bench_runner.core.columns import Figures
from bench_runner.models.checkpoints.safe_pickle import class_name, read_checkpoint
from bench_runner.models.model import Model
from bench_runner.separation.demucs.family import (
    CLASS_NAMES,
    as_bag,
    as_model,
    class_of,
    known_arguments,
    load_package_weights,
)
from bench_runner.separation.demucs.pretrained import pretrained_files
from bench_runner.separation.demucs.spec import DemucsModel

SOURCES = ["drums", "bass", "other", "vocals"]


def build(config: DemucsModel) -> Model:
    if config.name:
        return _pretrained(config.name, str(config.revision), config.loss)
    architecture: str | None = config.architecture
    args: Any = ()
    kwargs: dict[str, Any] = {"sources": SOURCES}
    package = None
    if config.checkpoint:
        package = read_checkpoint(Path(config.checkpoint), config.trust_checkpoint)
    if isinstance(package, dict) and "klass" in package:
        architecture = class_name(package["klass"]).lower()
        if architecture not in CLASS_NAMES:
            raise ValueError(f"{config.checkpoint} holds a {architecture}, which is no model of demucs 4.")
        args = package["args"]
        kwargs = known_arguments(architecture, package["kwargs"])
    if architecture is None:
        raise ValueError(f"{config.checkpoint} does not name its class. Set model.architecture.")

    module = class_of(architecture)(*args, **(kwargs | config.kwargs))
    facts: Figures = {}
    if config.label in CLASS_NAMES:  # A preset's label may name another class than the package holds.
        facts["model"] = architecture
    if config.checkpoint:
        facts |= load_package_weights(module, package, config)
    keep_padding = bool(config.checkpoint) or "use_train_segment" in config.kwargs
    return replace(as_model(module, config.loss, keep_padding=keep_padding), facts=facts)


def _pretrained(name: str, revision: str, loss: str | None) -> Model:
    from demucs.apply import BagOfModels
    from demucs.hf import load_safetensors_model

    files, description = pretrained_files(name, revision, offline=True)
    modules = [load_safetensors_model(file) for file in files]
    bag = BagOfModels(modules, description.get("weights"), description.get("segment"))
    members = [as_model(module, loss, keep_padding=True) for module in bag.models]
    model = as_bag(members, bag.weights) if len(members) > 1 else members[0]
    return replace(model, facts={"weights": "pretrained"})
