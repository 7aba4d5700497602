"""Reads how a transformers model's own processor prepares a picture."""

from functools import cache
from pathlib import Path
from typing import Any

import transformers

from bench_runner.models.images.preprocessing import RESAMPLING, Preprocessing, timm_preprocessing

_WARPS_FROM = 384  # ConvNeXt's processor crops only below this size.


@cache
def preprocessing_of(folder: Path) -> Preprocessing | None:
    """The preprocessing of the image processor in a model's folder, if it has one."""
    if not any(folder.glob("*processor_config.json")):
        return None
    processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    timm_config = getattr(processor, "data_config", None)
    if timm_config:
        return timm_preprocessing(timm_config)
    mean, std = _normalisation(processor)
    centre_share, keeps_aspect = _resizing(processor)
    return Preprocessing(
        mean=mean,
        std=std,
        centre_share=centre_share,
        keeps_aspect=keeps_aspect,
        resampling=RESAMPLING[int(_option(processor, "resample", 2))],
        is_bgr=bool(_option(processor, "do_flip_channel_order")),
    )


def _option(processor: Any, name: str, default: Any = None) -> Any:
    """An attribute of the processor, with `default` for one that is missing or None."""
    value = getattr(processor, name, None)
    if value is None:
        return default
    return value


def _normalisation(processor: Any) -> tuple[list[float], list[float]]:
    """The mean and the deviation of each channel, for pixels from 0 to 1."""
    scale = 255
    if _option(processor, "do_rescale", True):
        scale *= _option(processor, "rescale_factor", 1 / 255)
    mean = 0
    std = 1
    if _option(processor, "do_normalize", False):
        mean = _option(processor, "image_mean", mean)
        std = _option(processor, "image_std", std)
    return [value / scale for value in _by_channel(mean)], [value / scale for value in _by_channel(std)]


def _by_channel(value: Any) -> list[float]:
    if isinstance(value, list | tuple):
        return list(value)
    return [value] * 3


def _resizing(processor: Any) -> tuple[float, bool]:
    """The share of the resized image that the crop keeps, and whether resizing keeps the aspect."""
    size = dict(_option(processor, "size", {}))
    shortest_edge = size.get("shortest_edge")
    keeps_aspect = bool(shortest_edge)
    if _option(processor, "do_center_crop"):
        cropped = dict(_option(processor, "crop_size", {})).get("height")
        resized = shortest_edge or size.get("height")
        if cropped and resized:
            return min(1.0, cropped / resized), keeps_aspect
    crop_pct = _option(processor, "crop_pct")
    if not (crop_pct and shortest_edge):
        return 1.0, keeps_aspect
    if shortest_edge < _WARPS_FROM:
        return crop_pct, True
    return 1.0, False


def class_names_of(config: Any) -> list[list[str]]:
    """The names of each class. ImageNet's labels list several, with commas between them."""
    labels = getattr(config, "id2label", None) or {}
    return [[label, *label.split(",")] for _, label in sorted(labels.items())]
