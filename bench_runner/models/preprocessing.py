"""How a picture becomes a model's input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bench_runner.data.spec import DataSpec

RESAMPLING = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # as Pillow numbers them


@dataclass(frozen=True)
class Preprocessing:
    """The defaults are those of ImageNet's usual recipe."""

    mean: Sequence[float] = DataSpec.model_fields["mean"].default  # on a scale from 0 to 1
    std: Sequence[float] = DataSpec.model_fields["std"].default
    centre_share: float = 0.875  # of the resized picture's side, that the crop keeps
    keeps_aspect: bool = True
    resampling: str = "bilinear"
    is_bgr: bool = False

    def with_typed(self, data: DataSpec) -> "Preprocessing":
        """`data.mean` and `data.std` win, where they are not the defaults."""
        usual = Preprocessing()
        mean = self.mean if data.mean == usual.mean else data.mean
        return replace(self, mean=mean, std=self.std if data.std == usual.std else data.std)

    def describe(self, height: int, width: int) -> str:
        resized = [int(side / self.centre_share) for side in (height, width)]
        how = "keeping its aspect, to cover" if self.keeps_aspect else "to"
        crop = f", crop the central {height}x{width}" if self.keeps_aspect or self.centre_share < 1 else ""
        mean, std = ([round(float(value), 6) for value in own] for own in (self.mean, self.std))
        return (
            f"Resize ({self.resampling}) {how} {resized[0]}x{resized[1]}{crop}, scale "
            f"{'BGR' if self.is_bgr else 'RGB'} to 0-1, subtract {mean} and divide by {std}."
        )


def timm_preprocessing(config: Mapping[str, Any]) -> Preprocessing:
    return Preprocessing(
        mean=config["mean"],
        std=config["std"],
        centre_share=min(1.0, config.get("crop_pct") or Preprocessing.centre_share),
        keeps_aspect=config.get("crop_mode") != "squash",
        resampling=config["interpolation"] if config.get("interpolation") in RESAMPLING else "bilinear",
    )
