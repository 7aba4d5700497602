"""Keeps what nn.TransformerEncoder gives for padding, in a traced or compiled model.

In eager inference it looks at the mask. If all padding is at the end, it skips those positions and returns zeros for
them. A trace would bake that choice in, and an export or a compiled model would compute other values there.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn


def pad_as_eager(model: nn.Module) -> list[nn.Module]:
    """Changes the encoders in place, and returns them."""
    encoders: list[nn.Module] = [
        layer
        for layer in model.modules()
        if getattr(layer, "use_nested_tensor", False) and type(layer).forward is nn.TransformerEncoder.forward
    ]
    for encoder in encoders:
        encoder.forward = MethodType(forward, encoder)
    return encoders


def forward(
    encoder: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool | None = None
) -> Any:
    """An encoder's traceable forward pass. Methods are pickled by name, so a pickled one gets its original back."""
    is_plain = src_key_padding_mask is None or mask is not None or src.dim() != 3
    if is_plain or encoder.training or torch.is_grad_enabled():
        return nn.TransformerEncoder.forward(encoder, src, mask, src_key_padding_mask, is_causal)
    for layer in encoder.layers:
        src = layer(src, src_key_padding_mask=src_key_padding_mask)
    is_padding = src_key_padding_mask != 0
    has_gap = (is_padding[:, :-1] & ~is_padding[:, 1:]).any()
    src = src.masked_fill((is_padding & ~has_gap)[..., None], 0.0)
    return src if encoder.norm is None else encoder.norm(src)
