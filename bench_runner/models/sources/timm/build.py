"""A model of the timm library."""

from functools import partial
from typing import Any

import timm
import timm.data

from bench_runner.core.errors import nearest
from bench_runner.models.checkpoints.loading import load_weights
from bench_runner.models.checkpoints.safe_pickle import read_checkpoint
from bench_runner.models.input_spec import image
from bench_runner.models.model import Model
from bench_runner.models.preprocessing import timm_preprocessing
from bench_runner.models.sources import hub
from bench_runner.models.sources.timm.spec import TimmModel
from bench_runner.models.tasks import Classification


def look_up(name: str) -> dict[str, Any]:
    """For planning."""
    if not timm.is_model(name):
        raise ValueError(f"timm has no model {name}. {nearest(name, timm.list_models(), most_listed=3)}")
    own = timm.models.get_pretrained_cfg(name)
    height, width = own.input_size[1:] if own else (224, 224)
    return {"chunk_size": height if height == width else f"{height}x{width}", "repository": own and own.hf_hub_id}


def build(config: TimmModel) -> Model:
    arguments: dict[str, Any] = dict(config.kwargs)
    if not config.pretrained:
        arguments.setdefault("num_classes", config.num_classes)
    elif tag := str(config.weights_from).rpartition("/")[2].partition(".")[2]:
        arguments["pretrained_cfg"] = tag  # A later timm may have another default.
    module = timm.create_model(
        config.name.partition(".")[0] if "pretrained_cfg" in arguments else config.name, **arguments
    )
    facts: dict[str, Any] = {}
    if config.pretrained:
        file = hub.download(str(config.weights_from), hub.TIMM_WEIGHTS, config.revision, offline=True)
        facts = load_weights(module, read_checkpoint(file, trust=False), str(config.weights_from), config.strict)
        facts["weights"] = facts["weights"].replace("checkpoint", "pretrained")
    channels = arguments.get("in_chans") or module.pretrained_cfg.get("input_size", (3,))[0]
    own = timm_preprocessing(timm.data.resolve_data_config(module.pretrained_cfg))
    names = partial(_class_names, module.pretrained_cfg) if config.pretrained else tuple
    task = Classification(config.loss, config.num_classes)
    return Model(module, task, image(channels), facts=facts, preprocessing=lambda: own, class_names=names)


def _class_names(pretrained: dict[str, Any]) -> list[list[str]]:
    """WordNet's id and its words."""
    if not (subset := timm.data.infer_imagenet_subset(pretrained)):
        return []
    info = timm.data.ImageNetInfo(subset)
    return [[name, *info.label_name_to_description(name).split(",")] for name in info.label_names()]
