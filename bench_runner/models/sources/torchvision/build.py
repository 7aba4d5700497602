"""Builds a classification or segmentation model of torchvision."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torchvision import models

from bench_runner.core.errors import nearest
from bench_runner.models.images.preprocessing import Preprocessing
from bench_runner.models.input_spec import image
from bench_runner.models.model import Model
from bench_runner.models.sources.torchvision.spec import TorchvisionModel
from bench_runner.models.tasks import TASKS


def look_up(name: str, weights_name: str | None) -> dict[str, Any]:
    """A model's task, input size and weights. Planning asks this in a process of its own."""
    segmenters = models.list_models(models.segmentation)
    known = [*models.list_models(models), *segmenters]
    if name not in known:
        raise ValueError(f"torchvision has no classification or segmentation model {name}. {nearest(name, known, 3)}")
    weights = _weights(name, weights_name or "DEFAULT")
    transform = weights.transforms()
    info = {"weights": weights.name, "file": _cache_path(weights).name}
    if name in segmenters:
        return info | {"task": "segmentation", "chunk_size": transform.resize_size[0]}
    return info | {"task": "classification", "chunk_size": transform.crop_size[0]}


def download(name: str, weights_name: str, pinned_file: str) -> None:
    """Downloads the weights into torch's cache. Planning calls this in a process of its own."""
    weights = _weights(name, weights_name)
    path = _cache_path(weights)
    if path.name != pinned_file:
        raise ValueError(f"{weights} is now {path.name}, not the pinned {pinned_file}.")
    if not path.exists():
        try:
            weights.get_state_dict(progress=False, check_hash=True)
        except OSError as error:
            raise ValueError(f"Cannot download {weights.url} to {path}: {error}") from None


def _weights(name: str, weights_name: str) -> Any:
    """The member of a model's enum of weights."""
    choices = models.get_model_weights(name).__members__
    if weights_name not in choices:
        raise ValueError(f"model.revision={weights_name} does not exist. {nearest(weights_name, choices)}")
    return choices[weights_name]


def _cache_path(weights: Any) -> Path:
    return Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])


def build(config: TorchvisionModel) -> Model:
    arguments: dict[str, Any] = {}
    if config.pretrained:
        arguments["weights"] = _weights(config.name, str(config.revision))
    else:
        if config.num_classes:
            arguments["num_classes"] = config.num_classes
        if config.task == "segmentation":
            arguments["weights_backbone"] = None  # Otherwise it downloads the backbone's.
    module = models.get_model(config.name, **(arguments | config.kwargs))
    task = TASKS[config.task_name](config.loss, config.num_classes)
    weights = arguments.get("weights") or _weights(config.name, "DEFAULT")
    preprocessing = _preprocessing(weights.transforms())
    model = Model(module, task, image(), preprocessing=lambda: preprocessing)
    if not config.pretrained:
        return model
    class_names = [[name] for name in weights.meta["categories"]]
    return replace(model, facts={"weights": "pretrained"}, class_names=lambda: class_names)


def _preprocessing(transform: Any) -> Preprocessing:
    centre_share = 1.0
    if hasattr(transform, "crop_size"):
        centre_share = min(1.0, transform.crop_size[0] / transform.resize_size[0])
    return Preprocessing(
        mean=transform.mean, std=transform.std, centre_share=centre_share, resampling=transform.interpolation.value
    )
