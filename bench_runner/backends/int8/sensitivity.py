"""Ranks a model's layers by how far int8 in that layer alone moves the output, simulated in PyTorch."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from bench_runner.backends.context import Inputs
from bench_runner.models.state import state_kept
from bench_runner.portable.outputs import dense, named_values
from bench_runner.verify.checks.difference import Difference

# Each trial is a forward pass. Beyond these, neighbouring layers share one.
_MOST_TRIALS = 96
_MOST_LARGE_TRIALS = 24
# The input of each trial: about this many values, in at most this many batches.
_VALUES = 2**19
_MOST_BATCHES = 8


def by_sensitivity(module: nn.Module, layers: Sequence[str], batches: list[Inputs], is_static: bool) -> list[str]:
    """The layers, the most sensitive first. Static int8 rounds a layer's output as well as its input."""
    values = batches[0][0].numel()
    batches = batches[: min(_MOST_BATCHES, max(1, _VALUES // values))]

    def outputs() -> list[Tensor]:
        with state_kept(module):
            results = [module(*(x.clone() for x in batch)) for batch in batches]
        return [dense(value) for _, value in named_values(results) if value.is_floating_point() or value.is_complex()]

    reference = outputs()
    errors: dict[str, float] = {}
    size = math.ceil(len(layers) / (_MOST_LARGE_TRIALS if values > _VALUES else _MOST_TRIALS))
    for start in range(0, len(layers), size):
        group = layers[start : start + size]
        with ExitStack() as stack:
            for name in group:
                with suppress(AttributeError):  # Its weights are no module's own.
                    stack.enter_context(_in_int8(module.get_submodule(name), is_static))
            errors |= dict.fromkeys(group, Difference.of(outputs(), reference).error)
    return sorted(layers, key=lambda name: -errors[name])


@contextmanager
def _in_int8(layer: nn.Module, rounds_output: bool) -> Iterator[None]:
    def rounded(values: Any) -> Any:
        return tree_map_only(Tensor, _rounded_activation, values)

    with ExitStack() as undo:
        undo.enter_context(layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs)))
        if rounds_output:
            undo.enter_context(layer.register_forward_hook(lambda _, inputs, output: rounded(output)))
        for weight in layer.parameters(recurse=False):
            if weight.dim() > 1 and weight.is_floating_point():
                undo.callback(setattr, weight, "data", weight.data)
                weight.data = _rounded_weight(weight.data)
        yield


def _rounded_activation(x: Tensor) -> Tensor:
    if not x.is_floating_point() or x.is_nested or not x.numel():
        return x
    step = (x.max().clamp(min=0) - x.min().clamp(max=0)) / 255
    return (x / step).round() * step if 0 < step < math.inf else x


def _rounded_weight(weight: Tensor) -> Tensor:
    step = weight.abs().amax(tuple(range(1, weight.dim())), keepdim=True).clamp(min=torch.finfo().tiny) / 127
    return (weight / step).round() * step
