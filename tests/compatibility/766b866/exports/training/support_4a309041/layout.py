"""The channels-last memory layout."""

import torch
from torch import Tensor, nn

from .status import Unsupported


def _has_layout(tensor: Tensor) -> bool:
    return tensor.dim() == 4 and tensor.layout == torch.strided


def weights_to_channels_last(module: nn.Module) -> None:
    weights = [p for p in module.parameters() if _has_layout(p)]
    if not weights:
        raise Unsupported("channels_last changes nothing in a model with no 4-D weights.")
    # Not module.to(memory_format=...), which raises on a 5-D weight.
    for tensor in (*weights, *(buffer for buffer in module.buffers() if _has_layout(buffer))):
        tensor.data = tensor.data.to(memory_format=torch.channels_last)


def input_to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
