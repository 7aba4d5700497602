"""Makes a model return a sample of each layer's output, which any mode then computes, and compares such samples."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.models.module_marks import without_wrappers
from bench_runner.portable.outputs import tensors_in
from bench_runner.verify.checks.difference import Difference

LayerOutputs = dict[str, Tensor]  # in the order in which the layers end, each as `name#call#tensor`
_MOST_VALUES = 2**14  # of one output
_MOST_CALLS = 8  # of one layer, in one pass


class WithLayerOutputs(nn.Module):
    """Returns the model's `LayerOutputs`. It leaves hooks on the model for good."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.inner = model
        self.training = model.training
        outputs: LayerOutputs = {}
        calls: Counter[str] = Counter()

        def keep(name: str, _: nn.Module, __: Any, output: Any) -> None:
            calls[name] += 1
            if calls[name] > _MOST_CALLS:
                return
            for place, x in enumerate(tensors_in(output)):
                if x.layout == torch.strided and not (x.is_nested or x.is_complex() or x.is_quantized):
                    outputs[f"{name}#{calls[name]}#{place}"] = _sample_of(x)

        def take() -> LayerOutputs:
            taken = dict(outputs)
            outputs.clear()
            calls.clear()
            return taken

        self._take = take  # not as attributes, which a capture would take for the model's state
        users_model = without_wrappers(model) or model
        for name, layer in users_model.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                layer.register_forward_hook(partial(keep, name or type(layer).__name__))

    def forward(self, *inputs: Tensor) -> LayerOutputs:
        self._take()
        self.inner(*inputs)
        return self._take()


def _sample_of(x: Tensor) -> Tensor:
    """Returns a copy of values from all over the tensor. The step is odd, so that it meets every channel and column."""
    step = int(x.numel()) // _MOST_VALUES | 1
    return x.detach().reshape(-1)[::step].clone()


def layer_errors(candidate: Mapping[str, Tensor], reference: Mapping[str, Tensor]) -> dict[str, float]:
    """Returns the error of each output that both have, in the reference's order."""
    return {key: Difference.of([candidate[key].cpu()], [x]).error for key, x in reference.items() if key in candidate}
