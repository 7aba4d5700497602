"""DETR and its relatives name a ResNet of timm as their backbone. transformers has the same network itself."""

import re
from typing import Any

import transformers
from torch import nn

from bench_runner import extras

WARNING = "timm is not installed, so the backbone is transformers' own ResNet, with the same layers and weights."
_SIZES: dict[str, dict[str, Any]] = {
    "resnet18": {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"},
    "resnet50": {"depths": [3, 4, 6, 3]},
    "resnet101": {"depths": [3, 4, 23, 3]},
}


def is_needed(config: Any) -> bool:
    backbone = getattr(config, "backbone_config", None)
    is_plain = getattr(backbone, "backbone", None) in _SIZES and not getattr(config, "dilation", False)
    return is_plain and not extras.is_installed("timm")


def replace_in(config: Any) -> dict[str, str]:
    """Returns how the weights' names change."""
    sizes, stages = _SIZES[config.backbone_config.backbone], list(config.backbone_config.out_indices)
    config.backbone_config = transformers.ResNetConfig(out_indices=stages, **sizes)
    top = r"backbone\.conv_encoder\.model\."
    parts = {"conv": "convolution", "bn": "normalization"}
    renamed = {rf"{top}{theirs}1\.": f"backbone.model.embedder.embedder.{ours}." for theirs, ours in parts.items()}
    for stage, depth in enumerate(sizes["depths"]):
        for block in range(depth):
            old, new = rf"{top}layer{stage + 1}\.{block}\.", f"backbone.model.encoder.stages.{stage}.layers.{block}."
            for place, (theirs, ours) in enumerate(parts.items()):
                renamed[rf"{old}downsample\.{place}\."] = f"{new}shortcut.{ours}."
                renamed |= {rf"{old}{theirs}{layer + 1}\.": f"{new}layer.{layer}.{ours}." for layer in range(3)}
    return renamed


def train_like_timm(module: nn.Module) -> None:
    """All stages but the first."""
    for name, weight in module.named_parameters():
        if "backbone." in name:
            weight.requires_grad_(bool(re.search(r"stages\.[123]\.", name)))
