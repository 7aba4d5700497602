"""Replaces the timm ResNet that DETR and its relatives name as their backbone by the same network of transformers."""

import re
from typing import Any

import transformers
from torch import nn

from bench_runner.core import extras

WARNING = "timm is not installed, so the backbone is transformers' own ResNet, with the same layers and weights."
_SIZES: dict[str, dict[str, Any]] = {
    "resnet18": {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"},
    "resnet50": {"depths": [3, 4, 6, 3]},
    "resnet101": {"depths": [3, 4, 23, 3]},
}
_LAYER_NAMES = {"conv": "convolution", "bn": "normalization"}  # timm's, and transformers'


def _naming_config(config: Any) -> Any:
    """The config that names timm's network: the model's in transformers 4, and the backbone's in 5."""
    if getattr(config, "use_timm_backbone", False):
        return config
    return getattr(config, "backbone_config", None)


def is_needed(config: Any) -> bool:
    """Whether the backbone is a ResNet that can be replaced, and timm is not installed."""
    backbone = getattr(_naming_config(config), "backbone", None)
    is_replaceable = backbone in _SIZES and not getattr(config, "dilation", False)
    return is_replaceable and not extras.is_installed("timm")


def replace_in(config: Any) -> dict[str, str]:
    """Changes the config's backbone. Returns the `key_mapping` that `from_pretrained` then needs."""
    naming_config = _naming_config(config)
    sizes = _SIZES[naming_config.backbone]
    if naming_config is config:
        prefix = "backbone.conv_encoder.model"
        stages = list((config.backbone_kwargs or {}).get("out_indices", (1, 2, 3, 4)))
        config.update({"use_timm_backbone": False, "use_pretrained_backbone": False})
        config.backbone = None
        config.backbone_kwargs = None
    else:
        prefix = "backbone.model"
        stages = list(naming_config.out_indices)
    config.backbone_config = transformers.ResNetConfig(out_indices=stages, **sizes)
    return _key_mapping(sizes["depths"], prefix)


def _key_mapping(depths: list[int], prefix: str) -> dict[str, str]:
    """For the pattern of each layer's keys in the checkpoint, the start of its keys in the new backbone."""
    saved_prefix = r"backbone\.conv_encoder\.model\."
    mapping = {}
    for timm_name, name in _LAYER_NAMES.items():
        mapping[rf"{saved_prefix}{timm_name}1\."] = f"{prefix}.embedder.embedder.{name}."
    for stage, depth in enumerate(depths):
        for block in range(depth):
            old = rf"{saved_prefix}layer{stage + 1}\.{block}\."
            new = f"{prefix}.encoder.stages.{stage}.layers.{block}."
            for index, (timm_name, name) in enumerate(_LAYER_NAMES.items()):
                mapping[rf"{old}downsample\.{index}\."] = f"{new}shortcut.{name}."
                for layer in range(3):
                    mapping[rf"{old}{timm_name}{layer + 1}\."] = f"{new}layer.{layer}.{name}."
    return mapping


def train_like_timm(module: nn.Module) -> None:
    """Freezes the backbone's stem and first stage, as DETR does with timm's ResNet."""
    for name, weight in module.named_parameters():
        if "backbone." in name:
            weight.requires_grad_(bool(re.search(r"stages\.[123]\.", name)))
