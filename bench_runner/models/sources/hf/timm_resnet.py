"""DETR and its relatives name a ResNet of timm as their backbone. transformers has the same network itself."""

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


def _named_in(config: Any) -> Any:
    """transformers 4 names timm's network in the model's config, and 5 in one of the backbone's own."""
    return config if getattr(config, "use_timm_backbone", False) else getattr(config, "backbone_config", None)


def is_needed(config: Any) -> bool:
    is_plain = getattr(_named_in(config), "backbone", None) in _SIZES and not getattr(config, "dilation", False)
    return is_plain and not extras.is_installed("timm")


def replace_in(config: Any) -> dict[str, str]:
    """Returns how the weights' names change."""
    named, own = _named_in(config), "backbone.model"
    sizes = _SIZES[named.backbone]
    if named is config:
        stages, own = (
            list((config.backbone_kwargs or {}).get("out_indices", (1, 2, 3, 4))),
            "backbone.conv_encoder.model",
        )
        config.update({"use_timm_backbone": False, "use_pretrained_backbone": False})
        config.backbone = config.backbone_kwargs = None
    else:
        stages = list(named.out_indices)
    config.backbone_config = transformers.ResNetConfig(out_indices=stages, **sizes)
    top = r"backbone\.conv_encoder\.model\."
    parts = {"conv": "convolution", "bn": "normalization"}
    renamed = {rf"{top}{theirs}1\.": f"{own}.embedder.embedder.{ours}." for theirs, ours in parts.items()}
    for stage, depth in enumerate(sizes["depths"]):
        for block in range(depth):
            old, new = rf"{top}layer{stage + 1}\.{block}\.", f"{own}.encoder.stages.{stage}.layers.{block}."
            for place, (theirs, ours) in enumerate(parts.items()):
                renamed[rf"{old}downsample\.{place}\."] = f"{new}shortcut.{ours}."
                renamed |= {rf"{old}{theirs}{layer + 1}\.": f"{new}layer.{layer}.{ours}." for layer in range(3)}
    return renamed


def train_like_timm(module: nn.Module) -> None:
    """All stages but the first."""
    for name, weight in module.named_parameters():
        if "backbone." in name:
            weight.requires_grad_(bool(re.search(r"stages\.[123]\.", name)))
