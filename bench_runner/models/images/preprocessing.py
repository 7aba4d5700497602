"""How a picture becomes a model's input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bench_runner.data.spec import DataSpec

RESAMPLING = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # as Pillow numbers them


@dataclass(frozen=True)
class Preprocessing:
    """The resizing, crop and normalisation of a model's images. The defaults are ImageNet's usual recipe."""

    mean: Sequence[float] = DataSpec.model_fields["mean"].default  # on a scale from 0 to 1
    std: Sequence[float] = DataSpec.model_fields["std"].default
    centre_share: float = 0.875  # of the resized picture's side, that the crop keeps
    keeps_aspect: bool = True
    resampling: str = "bilinear"
    is_bgr: bool = False

    def with_typed(self, data: DataSpec) -> "Preprocessing":
        """A copy with `data.mean` and `data.std`, where the user has changed those from their defaults."""
        default = Preprocessing()
        preprocessing = self
        if data.mean != default.mean:
            preprocessing = replace(preprocessing, mean=data.mean)
        if data.std != default.std:
            preprocessing = replace(preprocessing, std=data.std)
        return preprocessing

    def describe(self, height: int, width: int) -> str:
        """The steps as a sentence, for an input of that size."""
        resized = f"{int(height / self.centre_share)}x{int(width / self.centre_share)}"
        if self.keeps_aspect:
            steps = [f"Resize ({self.resampling}) keeping its aspect, to cover {resized}"]
        else:
            steps = [f"Resize ({self.resampling}) to {resized}"]
        if self.keeps_aspect or self.centre_share < 1:
            steps.append(f"crop the central {height}x{width}")
        channel_order = "BGR" if self.is_bgr else "RGB"
        steps.append(f"scale {channel_order} to 0-1")
        steps.append(f"subtract {_rounded(self.mean)} and divide by {_rounded(self.std)}.")
        return ", ".join(steps)


def _rounded(values: Sequence[float]) -> list[float]:
    return [round(float(value), 6) for value in values]


def timm_preprocessing(config: Mapping[str, Any]) -> Preprocessing:
    """The preprocessing that a data config of timm describes."""
    resampling = config.get("interpolation", "")
    if resampling not in RESAMPLING:
        resampling = "bilinear"
    return Preprocessing(
        mean=config["mean"],
        std=config["std"],
        centre_share=min(1.0, config.get("crop_pct") or Preprocessing.centre_share),
        keeps_aspect=config.get("crop_mode") != "squash",
        resampling=resampling,
    )
