"""Rounds the weights of a converted model to CTranslate2's int8, except those of the layers that stay in float."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from ctranslate2.specs import model_spec
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_FLOAT_WEIGHT = "float_copy"
_LARGEST = 127


def linear_layers(model: nn.Module) -> list[str]:
    """Returns the names of the layers that int8 applies to."""
    return [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D)]


def weighted_layers(spec: Any) -> dict[str, Any]:
    """Returns the specs of the products and embeddings, by their scopes."""
    scopes = [name.removesuffix("/weight") for name in spec.variables() if name.endswith("/weight")]
    return {scope: model_spec.index_spec(spec, scope) for scope in scopes}


def is_product(scope: str) -> bool:
    return "embeddings" not in scope


def largest_weight(device_type: str) -> int:
    """Returns the largest int8 weight. Without VNNI, x86 adds two products in 16 bits, which 127 can overflow."""
    is_x86 = device_type == "cpu" and platform.machine() in ("x86_64", "AMD64")
    if is_x86 and not torch.cpu._is_vnni_supported():
        return _LARGEST // 2
    return _LARGEST


@dataclass(frozen=True)
class Int8:
    """Each row of a weight gets a scale, as in CTranslate2's own converter."""

    largest: int = _LARGEST  # in a product
    float_layers: Sequence[str] = ()  # by their names in the module

    def quantize(self, spec: Any, model: nn.Module) -> set[str]:
        """Finishes the spec that was converted from the model. Returns the scopes that are now in int8.

        On loading, CTranslate2 rounds every variable that is named `weight`, and only then resolves aliases. Each layer
        computes in the type of the weight that it finds. So a weight stays in float if it is an alias of another name.
        """
        layers = weighted_layers(spec)
        rows = [_largest_row(model.get_submodule(name)) for name in self.float_layers]
        # A convolution would be rounded and still compute in float.
        kept = {scope for scope, layer in layers.items() if layer.weight.dim() > 2 or _holds_any(layer.weight, rows)}
        spec.validate()
        spec.optimize(quantization="float32")
        tied = {layer.weight for scope, layer in layers.items() if is_product(scope) and isinstance(layer.weight, str)}
        for scope, layer in layers.items():
            if isinstance(layer.weight, str):  # It is tied to another, and so kept just if that one is.
                if scope in kept:
                    layer.weight = f"{layer.weight.removesuffix('/weight')}/{_FLOAT_WEIGHT}"
            elif scope in kept:
                vars(layer)[_FLOAT_WEIGHT] = layer.weight
                layer.weight = f"{scope}/{_FLOAT_WEIGHT}"
            elif is_product(scope) or f"{scope}/weight" in tied:
                _round(layer, self.largest)
            else:
                _round(layer, _LARGEST)
        return layers.keys() - kept


def _round(layer: Any, largest: int) -> None:
    weight = layer.weight.tensor
    peaks = weight.abs().amax(1)
    scales = torch.where(peaks > largest / torch.finfo().max, largest / peaks, 1.0)
    layer.weight = model_spec.PyTorchVariable((weight * scales[:, None]).round_().to(torch.int8))
    layer.weight_scale = model_spec.PyTorchVariable(scales)


def _largest_row(layer: Any) -> Tensor:
    """Loaders fuse, reorder and tie weights, so a layer is recognised by the values of one row."""
    weight: Tensor = layer.weight
    if isinstance(layer, Conv1D):
        weight = weight.T
    return weight[weight.abs().amax(1).argmax()].cpu()


def _holds_any(weight: Tensor, rows: list[Tensor]) -> bool:
    firsts = weight[:, 0].contiguous()
    return any((weight[firsts == row[0]] == row).all(1).any() for row in rows if len(row) == weight.shape[1])
