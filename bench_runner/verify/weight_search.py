"""Searches for the synthetic weights under which a check sees the most of a model."""

import math
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.models.state import held_tensors, load_tensors, state_kept
from bench_runner.portable.outputs import holds_no_numbers
from bench_runner.protocol import LayerSensitivity
from bench_runner.verify.checks.layer_sensitivity import layer_effects, layer_of
from bench_runner.verify.checks.weights import amplify, check_generator, reveal
from bench_runner.verify.coverage import MOST_HIDDEN_SHARE

Change = Callable[[Tensor, bool, torch.Generator], None]  # of a weight's values, given whether it is a shift
_ROUNDS = 4
_FAINT = 2e-3  # Lifting layers that show more than this turns deep models chaotic in bf16.
_DEAD = 1e-9


def layer_sensitivity(
    module: nn.Module, call: Callable[[], Any], tolerance: float, may_amplify: bool, may_change: bool = True
) -> LayerSensitivity:
    """Returns how much each layer shows in the result of `call`.

    With `may_change` it first replaces weights that hide a layer, and leaves the new ones in the module. With
    `may_amplify` too, it also revives dead layers and scales faint ones up.
    """
    generator = check_generator()
    is_changed = may_change and _reveal_layers(module, call, generator)
    effects = layer_effects(module, call, generator)
    if may_amplify and may_change:
        for change in _REVIVALS:
            revived = _revive_dead_layers(module, call, generator, effects, change)
            if revived:
                effects = revived
                is_changed = True
        # Under PyTorch's default initialisation, a signal fades with each layer that has no norm.
        for _ in range(_ROUNDS):
            stronger = _amplify_faint_layers(module, call, generator, effects, wanted=min(tolerance, _FAINT))
            if stronger is None:
                break
            effects = stronger
            is_changed = True

    sizes: Counter[str] = Counter()
    for name, weight in module.named_parameters():
        sizes[layer_of(name)] += weight.numel()
    layers = {name: [effects[name], size] for name, size in sizes.items() if name in effects}
    return {"is_changed": is_changed, "layers": layers}


def _reveal_layers(module: nn.Module, call: Callable[[], Any], generator: torch.Generator) -> bool:
    """Replaces the weights that hide a layer, unless that breaks the model. Returns whether it replaced any."""
    before = _copy_of(module)
    if not reveal(module, generator):
        return False
    if not _gives_numbers(module, call):
        load_tensors(module, before)
        return False
    return True


def _revive_dead_layers(
    module: nn.Module, call: Callable[[], Any], generator: torch.Generator, effects: dict[str, float], change: Change
) -> dict[str, float] | None:
    """Changes the layers that do not show at all, as behind a ReLU whose few inputs are all negative.

    Returns the new effects. If that does not help, it changes nothing.
    """
    dead = {name for name, effect in effects.items() if effect <= _DEAD}
    weights = dict(module.named_parameters())
    dead_size = sum(weight.numel() for name, weight in weights.items() if layer_of(name) in dead)
    if dead_size <= MOST_HIDDEN_SHARE * sum(weight.numel() for weight in weights.values()):
        return None
    # The layer that silences the ReLU may itself seem to show, since a large change of it would end that.
    layers = dict.fromkeys(map(layer_of, weights))
    chosen = dead | {earlier for earlier, layer in pairwise(layers) if layer in dead and earlier in effects}
    before = _copy_of(module)
    for name, weight in weights.items():
        if layer_of(name) not in chosen:
            continue
        if weight.is_floating_point() and weight.layout == torch.strided and 0 not in weight.stride():
            change(weight.detach(), "bias" in name.rpartition(".")[2], generator)
    if _gives_numbers(module, call):
        revived = layer_effects(module, call, generator)
        if sum(effect <= _DEAD for effect in revived.values()) < len(dead):
            return revived
    load_tensors(module, before)
    return None


def _raise_shifts(values: Tensor, is_shift: bool, generator: torch.Generator) -> None:
    if is_shift:
        values.abs_().add_(0.5)


def _negate(values: Tensor, is_shift: bool, generator: torch.Generator) -> None:
    if values.dim():
        values.neg_()


def _draw_signs(values: Tensor, is_shift: bool, generator: torch.Generator) -> None:
    if values.dim() > 1:
        values.mul_(torch.randn(values.shape, generator=generator).sign_().to(values))


_REVIVALS: tuple[Change, ...] = (_raise_shifts, _negate, _draw_signs, _draw_signs)


def _amplify_faint_layers(
    module: nn.Module, call: Callable[[], Any], generator: torch.Generator, effects: dict[str, float], wanted: float
) -> dict[str, float] | None:
    """Doubles the faint layers' weights, and returns the new effects. If that does not help, it changes nothing."""
    faint = {name for name, effect in effects.items() if _DEAD < effect < 2 * wanted}
    shortfall = _shortfall(effects, wanted)
    if not faint or not shortfall:
        return None
    before = _copy_of(module)
    amplify({name: weight for name, weight in module.named_parameters() if layer_of(name) in faint})
    if _gives_numbers(module, call):
        stronger = layer_effects(module, call, generator)
        if _shortfall(stronger, wanted) < shortfall:
            return stronger
    load_tensors(module, before)
    return None


def _shortfall(effects: dict[str, float], wanted: float) -> float:
    """Returns how far the layers lie below the wanted effect, summed on a logarithmic scale."""
    return sum(max(0.0, math.log(wanted / max(effect, _DEAD))) for effect in effects.values())


def _gives_numbers(module: nn.Module, call: Callable[[], Any]) -> bool:
    try:
        with state_kept(module), torch.no_grad():
            return not holds_no_numbers(call())
    except (RuntimeError, ValueError, AssertionError):
        return False


def _copy_of(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in held_tensors(module).items()}
