"""Makes up the weights under which a check sees the most of a model, and says what it sees with them."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.models.state import held_tensors, load_tensors, state_kept
from bench_runner.portable.outputs import holds_no_numbers
from bench_runner.protocol import LayerSensitivity
from bench_runner.verify.checks.layer_sensitivity import layer_effects, layer_of
from bench_runner.verify.checks.weights import amplify, own_generator, reveal

_ROUNDS = 4
_FAINT = 2e-3  # Lifting layers that show more than this turns deep models chaotic in bf16.
_DEAD = 1e-9


def survey(
    module: nn.Module, call: Callable[[], Any], tolerance: float, may_amplify: bool, may_change: bool = True
) -> LayerSensitivity:
    """Leaves those weights in the module."""
    generator = own_generator()

    def is_sound() -> bool:
        try:
            with state_kept(module), torch.no_grad():
                return not holds_no_numbers(call())
        except (RuntimeError, ValueError, AssertionError):
            return False

    def shortfall(effects: dict[str, float]) -> float:
        return sum(max(0.0, math.log(min(tolerance, _FAINT) / max(one, _DEAD))) for one in effects.values())

    kept = _copy_of(module)
    is_changed = may_change and reveal(module, generator) > 0
    if is_changed and not is_sound():
        load_tensors(module, kept)
        is_changed = False
    effects = layer_effects(module, call, generator)
    # Under PyTorch's default initialisation, a signal fades with each layer that has no norm.
    for _ in range(_ROUNDS if may_amplify and may_change else 0):
        faint = {name for name, effect in effects.items() if _DEAD < effect < 2 * min(tolerance, _FAINT)}
        if not faint or not shortfall(effects):
            break
        kept = _copy_of(module)
        amplify({name: weight for name, weight in module.named_parameters() if layer_of(name) in faint})
        if not is_sound() or shortfall(after := layer_effects(module, call, generator)) >= shortfall(effects):
            load_tensors(module, kept)
            break
        effects, is_changed = after, True
    sizes: Counter[str] = Counter()
    for name, weight in module.named_parameters():
        sizes[layer_of(name)] += weight.numel()
    return {
        "is_changed": is_changed,
        "layers": {name: [effects[name], sizes[name]] for name in sizes if name in effects},
    }


def _copy_of(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in held_tensors(module).items()}
