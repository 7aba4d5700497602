"""Finds how much sound a recorded call of Whisper's `generate` holds. A script hands over only its features."""

from typing import Any

from torch import Tensor

from bench_runner.portable.arguments import Arguments

_FRAME_S = 0.01
UNMASKED = (
    "The script gives generate no attention_mask, so the real-time factor counts each recording up to its last sound."
)


def features_in(model: Any, arguments: Arguments) -> Tensor | None:
    """Returns Whisper's input, as (items, bands, frames). None for any other model, whose frames' rate is unknown."""
    args, kwargs = arguments
    if model.config.model_type != "whisper":
        return None
    features: Tensor | None = args[0] if args else kwargs.get("input_features")
    return features


def seconds_in(features: Tensor, mask: Tensor | None) -> float:
    """Returns the length of all items, without their padding."""
    if mask is not None:
        return _FRAME_S * int(mask.sum())
    # In the padding, each band lies at the floor that the feature extractor has set.
    has_sound = (features != features.amin((1, 2), keepdim=True)).any(1)
    up_to_last_sound = has_sound.flip(1).cumsum(1) > 0
    return _FRAME_S * int(up_to_last_sound.sum())
