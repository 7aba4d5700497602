"""Measures how much each layer shows in a model's output. A fault in a layer that does not show cannot be caught.

A layer's effect is the relative change of the output when its weights change at random by their own size.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from bench_runner.models.operators import watching_operators
from bench_runner.models.state import state_kept, values_of
from bench_runner.portable.outputs import dense, named_values
from bench_runner.verify.checks.difference import Difference, unmasked
from bench_runner.verify.checks.weights import jitter

_PROJECTIONS = 2
_MOST_TRIALS = 8
_MOST_EFFECT = 1e9  # in place of an infinite one
_MEMORY_SHARE = 0.25  # of the host's free memory, for the activations that a backward pass needs


class _TooLarge(Exception):
    """The activations for a backward pass would take too much of the host's memory."""


def layer_of(parameter: str) -> str:
    return parameter.rpartition(".")[0] or parameter


def layer_effects(module: nn.Module, forward: Callable[[], Any], generator: torch.Generator) -> dict[str, float]:
    """Returns the effect of each layer that `forward` uses."""

    def call() -> list[Tensor]:
        torch.manual_seed(0)
        return [dense(value) for _, value in named_values(forward())]

    with state_kept(module):
        with torch.no_grad():
            call()  # Some weights matter only once a cache has something in it.
        layers = _used_layers(module, call)
        try:
            effects = _by_gradients(module, layers, call, generator)
        except (_TooLarge, RuntimeError):  # such as a model that works in place, or that hands its tensors to numpy
            effects = {}
        unreached = {name: weights for name, weights in layers.items() if not effects.get(name)}
        return effects | _by_trials(module, unreached, call, generator)


def _used_layers(module: nn.Module, call: Callable[[], Any]) -> dict[str, list[Tensor]]:
    """Returns the weights that a call passes to any operator, by layer."""
    used: set[int] = set()
    with state_kept(module), torch.no_grad(), watching_operators(lambda _, seen: used.update(map(_address, seen))):
        call()
    layers: dict[str, list[Tensor]] = defaultdict(list)
    for name, weight in module.named_parameters():
        if (weight.is_floating_point() or weight.is_complex()) and weight.numel() and _address(weight) in used:
            layers[layer_of(name)].append(weight)
    return layers


def _address(tensor: Tensor) -> int:
    """Returns what identifies a tensor's memory, which its views share."""
    if tensor.layout == torch.strided:
        return tensor.untyped_storage()._cdata
    return id(tensor)


def _by_gradients(
    module: nn.Module, layers: dict[str, list[Tensor]], call: Callable[[], list[Tensor]], generator: torch.Generator
) -> dict[str, float]:
    """Estimates all effects at once, to first order, from the gradient of a random projection of the output."""
    names = [name for name, of_layer in layers.items() for _ in of_layer]
    weights = [weight.requires_grad_() for of_layer in layers.values() for weight in of_layer]
    room_bytes = _MEMORY_SHARE * psutil.virtual_memory().available
    seen = {_address(weight) for weight in weights}

    def count(saved: Tensor) -> Tensor:
        nonlocal room_bytes
        if not saved.is_cuda and saved.layout == torch.strided and _address(saved) not in seen:
            seen.add(_address(saved))
            room_bytes -= saved.untyped_storage().nbytes()
            if room_bytes < 0:
                raise _TooLarge
        return saved.detach()

    squares: dict[str, float] = defaultdict(float)
    with state_kept(module), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved):
        outputs = _scaled_to_unit_norm([unmasked(output) for output in call() if output.requires_grad])
        if not (outputs and weights):
            return {}
        for _ in range(_PROJECTIONS):
            signs = [torch.randn(output.shape, generator=generator).sign_().to(output) for output in outputs]
            gradients = torch.autograd.grad(outputs, weights, signs, retain_graph=True, allow_unused=True)
            for name, weight, gradient in zip(names, weights, gradients, strict=True):
                if gradient is not None:
                    squares[name] += float((dense(gradient) * dense(weight.detach())).norm()) ** 2
    return {name: math.sqrt(square / _PROJECTIONS) for name, square in squares.items() if math.isfinite(square)}


def _scaled_to_unit_norm(outputs: list[Tensor]) -> list[Tensor]:
    """Leaves out the outputs that are all zeros."""
    norms = [float(output.detach().norm()) for output in outputs]
    return [output / norm for output, norm in zip(outputs, norms, strict=True) if norm]


def _by_trials(
    module: nn.Module, layers: dict[str, list[Tensor]], call: Callable[[], list[Tensor]], generator: torch.Generator
) -> dict[str, float]:
    """Measures effects by changing the weights, for layers that no gradient reaches.

    If those are many, neighbours are tried together and share an effect.
    """
    if not layers:
        return {}

    def trial() -> list[Tensor]:
        with state_kept(module), torch.no_grad():
            return [output.clone() for output in call()]

    unchanged = trial()
    names = list(layers)
    group_size = math.ceil(len(names) / _MOST_TRIALS)
    effects: dict[str, float] = {}
    for start in range(0, len(names), group_size):
        group = names[start : start + group_size]
        weights = [weight for name in group for weight in layers[name]]
        before = [values_of(weight).clone() for weight in weights]
        jitter(weights, math.sqrt(3), generator)  # whose standard deviation is the weight's own size
        errors = [Difference.of([a], [b]).error for a, b in zip(trial(), unchanged, strict=False)]
        for weight, values in zip(weights, before, strict=True):
            values_of(weight).copy_(values)
        effects |= dict.fromkeys(group, min(max(errors, default=0.0), _MOST_EFFECT))
    return effects
