"""Builds a model of the timm library."""

from dataclasses import replace
from functools import partial
from typing import Any

import timm
import timm.data
from torch import nn

from bench_runner.core.columns import Figures
from bench_runner.core.errors import nearest
from bench_runner.models.checkpoints.loading import load_weights
from bench_runner.models.checkpoints.safe_pickle import read_checkpoint
from bench_runner.models.images.preprocessing import timm_preprocessing
from bench_runner.models.input_spec import image
from bench_runner.models.model import Model
from bench_runner.models.sources import hub
from bench_runner.models.sources.timm.spec import TimmModel
from bench_runner.models.tasks import Classification


def look_up(name: str) -> dict[str, Any]:
    """A model's input size, and the repository of its weights. Planning asks this in a process of its own."""
    if not timm.is_model(name):
        raise ValueError(f"timm has no model {name}. {nearest(name, timm.list_models(), most_listed=3)}")
    pretrained_cfg = timm.models.get_pretrained_cfg(name)
    if not pretrained_cfg:
        return {"chunk_size": 224, "repository": None}
    height, width = pretrained_cfg.input_size[1:]
    return {"chunk_size": height if height == width else f"{height}x{width}", "repository": pretrained_cfg.hf_hub_id}


def build(config: TimmModel) -> Model:
    module = _create(config)
    channels: Any = config.kwargs.get("in_chans") or module.pretrained_cfg.get("input_size", (3,))[0]
    preprocessing = timm_preprocessing(timm.data.resolve_data_config(module.pretrained_cfg))
    task = Classification(config.loss, config.num_classes)
    model = Model(module, task, image(channels), preprocessing=lambda: preprocessing)
    if not config.pretrained:
        return model
    facts = _load_pretrained(module, config)
    return replace(model, facts=facts, class_names=partial(_class_names, module.pretrained_cfg))


def _create(config: TimmModel) -> Any:
    """The module, with random weights."""
    arguments: dict[str, Any] = dict(config.kwargs)
    if config.pretrained:
        tag = str(config.weights_from).rpartition("/")[2].partition(".")[2]  # as in timm/resnet18.a1_in1k
        if tag:
            arguments["pretrained_cfg"] = tag  # A later timm may have another default.
    else:
        arguments.setdefault("num_classes", config.num_classes)
    name = config.name
    if "pretrained_cfg" in arguments:  # That takes the place of a tag in the name.
        name = name.partition(".")[0]
    return timm.create_model(name, **arguments)


def _load_pretrained(module: nn.Module, config: TimmModel) -> Figures:
    repository = str(config.weights_from)
    file = hub.download(repository, hub.TIMM_WEIGHTS, config.revision, offline=True)
    facts = load_weights(module, read_checkpoint(file, trust=False), name=repository, strict=config.strict)
    if facts["weights"] == "checkpoint":
        facts["weights"] = "pretrained"
    return facts


def _class_names(pretrained_cfg: dict[str, Any]) -> list[list[str]]:
    """The names of each ImageNet class: its WordNet id and its words."""
    subset = timm.data.infer_imagenet_subset(pretrained_cfg)
    if not subset:
        return []
    info = timm.data.ImageNetInfo(subset)
    return [[name, *info.label_name_to_description(name).split(",")] for name in info.label_names()]
