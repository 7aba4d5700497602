"""Ranks a model's layers by how far int8 in that layer alone moves the output, simulated in PyTorch."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import accumulate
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
_TOKEN_VALUES = 2**11  # A whole number is usually a token, which costs a model as much as this many pixels.


def by_sensitivity(
    module: nn.Module, layers: Sequence[str], samples: list[Inputs], form: str, report: Callable[[str], None]
) -> list[str]:
    """The layers, the most sensitive first. `form` is a value of `precision.quantize`."""
    batches = few_items(module, samples)
    is_large = _values_in(batches[0]) > _VALUES

    def outputs() -> list[Tensor]:
        with state_kept(module):
            results = [module(*(x.clone() for x in batch)) for batch in batches]
        return [dense(value) for _, value in named_values(results) if value.is_floating_point() or value.is_complex()]

    reference = outputs()
    errors: dict[str, float] = {}
    size = math.ceil(len(layers) / (_MOST_LARGE_TRIALS if is_large else _MOST_TRIALS))
    for start in range(0, len(layers), size):
        report(f"ranking the layers for int8: {start} of {len(layers)}")
        group = layers[start : start + size]
        with ExitStack() as stack:
            for name in group:
                with suppress(AttributeError):  # Its weights are no module's own.
                    stack.enter_context(_in_int8(module.get_submodule(name), form))
            errors |= dict.fromkeys(group, Difference.of(outputs(), reference).error)
    return sorted(layers, key=lambda name: -errors[name])


def few_items(module: nn.Module, samples: list[Inputs]) -> list[Inputs]:
    """Returns the first samples, up to about `_VALUES`. A batch beyond that is cut, if the module takes it so."""
    first = samples[0]
    if _values_in(first) > _VALUES:
        return [_first_items(module, first)]
    totals = accumulate(map(_values_in, samples[:_MOST_BATCHES]))
    return samples[: sum(total <= _VALUES for total in totals)]


def _values_in(inputs: Inputs) -> int:
    main = inputs[0]
    if main.dtype in (torch.int32, torch.int64):
        return main.numel() * _TOKEN_VALUES
    return main.numel()


def _first_items(module: nn.Module, batch: Inputs) -> Inputs:
    items = len(batch[0])
    kept = max(1, items * _VALUES // _values_in(batch))
    cut = tuple(x[:kept] if x.shape[:1] == (items,) else x for x in batch)
    try:
        with state_kept(module):
            module(*(x.clone() for x in cut))
    except (RuntimeError, ValueError, IndexError, AssertionError):  # The first axis is no batch, or a fixed one.
        return batch
    return cut


@contextmanager
def _in_int8(layer: nn.Module, form: str) -> Iterator[None]:
    def rounded(values: Any) -> Any:
        return tree_map_only(Tensor, _rounded_activation, values)

    with ExitStack() as undo:
        if form != "int8_weights":
            undo.enter_context(layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs)))
        if form == "int8":  # Static int8 rounds a layer's output as well as its input.
            undo.enter_context(layer.register_forward_hook(lambda _, inputs, output: rounded(output)))
        for weight in layer.parameters(recurse=False):
            if weight.dim() > 1 and weight.is_floating_point():
                undo.callback(setattr, weight, "data", weight.data)
                if type(layer).__name__ == "Conv1D":  # GPT-2's linear layer, whose outputs are the columns
                    weight.data = _rounded_weight(weight.data.T).T
                else:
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
