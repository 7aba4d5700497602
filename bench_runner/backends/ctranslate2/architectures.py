"""Says whether a module is one that CTranslate2's converter reads rightly. The converter takes only its weights."""

import copy
from typing import Any

import torch
import transformers
from ctranslate2.converters.transformers import _MODEL_LOADERS
from torch import nn

from bench_runner.status import Unsupported

_INSTEAD = "Use optimize=compile or openvino."
_OWN_METHODS = ("__init__", "generate")  # A subclass's `generate` still runs, above the engine.


def loader_for(model: Any) -> Any:
    """Returns CTranslate2's loader for the model. Raises Unsupported if it has none."""
    loader = _MODEL_LOADERS.get(type(model.config).__name__)
    stock_class = _stock_class(model)
    if loader is None or getattr(transformers, loader.architecture_name, None) is None:
        raise Unsupported(f"CTranslate2 has no converter for {stock_class.__name__}. {_INSTEAD}")
    expected = getattr(transformers, loader.architecture_name)
    if expected is not stock_class and loader.architecture_name != "AutoModelForCausalLM":
        raise Unsupported(f"CTranslate2 converts {expected.__name__}, and not {stock_class.__name__}. {_INSTEAD}")
    return loader


def check_code(model: Any) -> None:
    """Raises Unsupported if the model runs code of the user's, which the conversion would leave out."""
    stock_class = _stock_class(model)
    own_classes = [kind for kind in type(model).__mro__ if kind not in stock_class.__mro__]
    for kind in own_classes:
        for name, value in vars(kind).items():
            if _is_code(value) and name not in _OWN_METHODS and hasattr(stock_class, name):
                raise _not_stock(f"{kind.__name__} has its own {name}")

    for name, module in model.named_modules():
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        if not all(_is_from_transformers(hook) for hook in hooks):
            raise _not_stock(f"{name or 'the model'} has a hook")
        for method, value in vars(module).items():
            if callable(value) and method not in _OWN_METHODS and callable(getattr(type(module), method, None)):
                raise _not_stock(f"the {method} of {name or 'the model'} has been replaced")


def check_layers(model: Any) -> None:
    """Raises Unsupported unless the model has just the layers and weights that its config describes."""
    with torch.device("meta"):
        stock = _stock_class(model)(copy.deepcopy(model.config))
    layers = dict(model.named_modules(remove_duplicate=False))
    stock_layers = dict(stock.named_modules(remove_duplicate=False))
    for name, layer in layers.items():
        stock_layer = stock_layers.get(name)
        if name and type(layer) is not type(stock_layer):
            raise _not_stock(f"{name} is a {type(layer).__module__}.{type(layer).__name__}")
        if stock_layer is not None and _weights_of(layer) != _weights_of(stock_layer):
            raise _not_stock(f"the weights of {name} are not the plain ones that the config describes")
    for name in stock_layers.keys() - layers.keys():
        raise _not_stock(f"{name} has been removed")


def _weights_of(layer: nn.Module) -> dict[str, tuple[type, torch.Size, bool]]:
    weights = layer.named_parameters(recurse=False)
    return {name: (type(weight), weight.shape, weight.is_floating_point()) for name, weight in weights}


def _stock_class(model: Any) -> Any:
    return next(kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers."))


def _is_code(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def _is_from_transformers(hook: Any) -> bool:
    """transformers records attentions and hidden states with hooks, which change nothing."""
    return str(getattr(hook, "__module__", "")).startswith("transformers.")


def _not_stock(reason: str) -> Unsupported:
    return Unsupported(
        f"CTranslate2 converts only the stock layers of transformers, and {reason}. "
        "Merge adapters and leave quantizing to the engine, or use optimize=compile."
    )
