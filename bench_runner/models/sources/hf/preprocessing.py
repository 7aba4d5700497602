"""Reads how a transformers model's own processor prepares a picture."""

from functools import cache
from pathlib import Path
from typing import Any

import transformers

from bench_runner.models.preprocessing import RESAMPLING, Preprocessing, timm_preprocessing

_WARPS_FROM = 384  # ConvNeXt's processor crops only below this size.


@cache
def preprocessing_of(folder: Path) -> Preprocessing | None:
    if not any(folder.glob("*processor_config.json")):
        return None
    processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    if timm_config := getattr(processor, "data_config", None):
        return timm_preprocessing(timm_config)

    def own(name: str, otherwise: Any = None) -> Any:
        return otherwise if getattr(processor, name, None) is None else getattr(processor, name)

    scale = 255 * (own("rescale_factor", 1 / 255) if own("do_rescale", True) else 1)
    normalises = own("do_normalize", False)
    mean, std = (
        _by_channel(own(name, plain) if normalises else plain) for name, plain in (("image_mean", 0), ("image_std", 1))
    )
    size, crop = dict(own("size", {})), dict(own("crop_size", {})) if own("do_center_crop") else {}
    shortest, share = size.get("shortest_edge"), 1.0
    if crop.get("height") and (shortest or size.get("height")):
        share = min(1.0, crop["height"] / (shortest or size["height"]))
    elif own("crop_pct") and shortest:
        share, shortest = (own("crop_pct"), shortest) if shortest < _WARPS_FROM else (1.0, None)
    return Preprocessing(
        mean=[value / scale for value in mean],
        std=[value / scale for value in std],
        centre_share=share,
        keeps_aspect=bool(shortest),
        resampling=RESAMPLING[int(own("resample", 2))],
        is_bgr=bool(own("do_flip_channel_order")),
    )


def _by_channel(value: Any) -> list[float]:
    return list(value) if isinstance(value, list | tuple) else [value] * 3


def class_names_of(config: Any) -> list[list[str]]:
    """ImageNet's labels list several names, with commas between them."""
    return [[label, *label.split(",")] for _, label in sorted((getattr(config, "id2label", None) or {}).items())]
