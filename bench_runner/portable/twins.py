"""A light copy of the user's module, which can be converted or called while the original stays as it is."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from bench_runner.portable import applied

HOOKS = ("_forward_pre_hooks", "_forward_hooks")
OWN_FORWARD = "a forward of its own"
_INERT_HOOKS = "transformers.utils.output_capturing"  # They stay installed, and act only if a keyword asks for it.
_DEEPEST = 3  # of containers within an attribute


def name_of_hook(hook: Callable[..., Any]) -> str | None:
    """Returns what a hook is called in any process, or None if it changes nothing."""
    if getattr(hook, "__module__", None) == _INERT_HOOKS:
        return None
    return str(getattr(hook, "__name__", type(hook).__name__))


def has_other_forward(module: nn.Module) -> bool:
    """Whether the instance has another `forward` than its class. Accelerate's only moves inputs to their device."""
    forward: Any = vars(module).get("forward")
    if forward is not None and any(forward is export for export in list(applied.ALL)):  # It computes the same.
        forward = forward.__wrapped__
    if forward is None or isinstance(module, torch.jit.ScriptModule):
        return False
    if type(vars(module).get("_hf_hook")).__name__ == "AlignDevicesHook" and isinstance(forward, partial):
        forward = vars(module).get("_old_forward")
    return not (isinstance(forward, MethodType) and forward.__func__ is type(module).forward)


def hooks_on(module: nn.Module) -> Iterator[str]:
    """Yields the name of whatever a call of this module runs besides its class's `forward`."""
    for kind in HOOKS:
        yield from filter(None, map(name_of_hook, getattr(module, kind).values()))
    if has_other_forward(module):
        yield OWN_FORWARD


def twin_of(
    module: nn.Module,
    hooks: Mapping[str, Sequence[str]],
    shares_weights: bool = True,
    stand_ins: Mapping[int, torch.Tensor] = {},
) -> nn.Module:
    """Returns the copy, with only the hooks that `hooks` names for each layer. It may share the parameters' memory.

    `stand_ins` take the place of the parameters with those ids.
    """
    twins: dict[int, Any] = dict(stand_ins)
    for weight in module.parameters():
        values = weight.detach() if shares_weights else weight.detach().clone()
        twins.setdefault(id(weight), nn.Parameter(values, weight.requires_grad and not values.is_inference()))
    for buffer in module.buffers():
        twins[id(buffer)] = buffer.detach().clone()
    plain_layers = {}
    for name, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            twins[id(layer)] = copy.deepcopy(layer)
        else:
            twins[id(layer)] = object.__new__(type(layer))
            plain_layers[name] = layer
    for forward in applied.applied_in(module):
        twins[id(forward)] = _within_twin(forward.__wrapped__, twins, _DEEPEST)
    for name, layer in plain_layers.items():
        attributes = vars(twins[id(layer)])
        attributes.update({key: _within_twin(value, twins, _DEEPEST) for key, value in vars(layer).items()})
        attributes.pop("_compiled_call_impl", None)
        kept = (None, *hooks.get(name, ()))
        for kind in HOOKS:
            attributes[kind] = OrderedDict(item for item in attributes[kind].items() if name_of_hook(item[1]) in kept)
        if OWN_FORWARD not in kept:
            attributes.pop("forward", None)
    twin: nn.Module = twins[id(module)]
    applied.TWINS[id(twin)] = twin
    return twin


def _within_twin(value: Any, twins: Mapping[int, Any], depth: int) -> Any:
    """Returns an attribute's value with each module and weight in it replaced by its twin."""
    if id(value) in twins:
        return twins[id(value)]
    if not depth:
        return value
    within = partial(_within_twin, twins=twins, depth=depth - 1)
    if type(value) in (dict, OrderedDict):
        return type(value)((key, within(item)) for key, item in value.items())
    if type(value) in (list, tuple, set):
        return type(value)(map(within, value))
    if type(value) is MethodType:
        return MethodType(value.__func__, within(value.__self__))
    if type(value) is partial:
        return partial(within(value.func), *map(within, value.args), **within(value.keywords))
    return value
