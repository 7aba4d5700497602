"""Builds the layers that follow the pooling of a sentence-transformers model, with their saved weights."""

from collections import OrderedDict
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from bench_runner.models.sources.hf.sentence_modules import WEIGHT_FILES, SavedModule, SentenceModules, activation_of
from bench_runner.portable.pooling import Dense, Normalize, Truncate


def build_head(modules: SentenceModules, folder: Path, pretrained: bool) -> nn.Sequential:
    head = nn.Sequential()
    for saved in modules.layers:
        try:
            layer = _build_layer(saved)
        except KeyError as error:
            raise ValueError(f"{folder / saved.path / 'config.json'} lacks {error}.") from None
        if pretrained and saved.has_weights:
            _load_weights(layer, folder / saved.path)
        head.append(layer)
    if modules.width:
        head.append(Truncate(modules.width))
    return head


def _build_layer(saved: SavedModule) -> nn.Module:
    """Returns a layer whose weights have the names that sentence-transformers saves them under."""
    config = saved.config
    if saved.kind == "Normalize":
        return Normalize()
    if saved.kind == "Dropout":  # The head never trains.
        return nn.Identity()
    if saved.kind == "LayerNorm":
        return nn.Sequential(OrderedDict(norm=nn.LayerNorm(config["dimension"])))

    linear = nn.Linear(config["in_features"], config["out_features"], bias=config.get("bias", True))
    residual: nn.Module | None = None
    if config.get("use_residual"):
        residual = nn.Identity()
        if linear.in_features != linear.out_features:
            residual = nn.Linear(linear.in_features, linear.out_features, bias=False)
    return Dense(linear, getattr(nn, activation_of(config))(), residual)


def _load_weights(layer: nn.Module, folder: Path) -> None:
    path = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)
    if path is None:
        raise ValueError(f"{folder} has no {' or '.join(WEIGHT_FILES)}. model.pooling=false leaves that layer out.")
    if path.suffix == ".safetensors":
        layer.load_state_dict(safetensors.torch.load_file(path))
    else:
        layer.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
