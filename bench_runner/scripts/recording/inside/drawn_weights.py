"""Tells weights that are random in each run from those that the script loads or seeds.

We seed the script, so that it makes the same calls each time. What it draws under our seed, it would draw anew alone.
"""

import functools
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.portable.wrapping import replace, wholly_uncompiled

_MARKED_VALUES = 16
_LEAST_RANKED = 12  # Fewer values may have the same ranks by chance.
_MOST_MARKS = 2**17


class DrawnWeights:
    def __init__(self, our_seed: int, undoing: ExitStack) -> None:
        self._our_seed = our_seed
        self._marks: set[Hashable] = set()
        self._state = torch.get_rng_state()
        for name in ("uniform_", "normal_"):  # which all of nn.init ends in
            replace(undoing, Tensor, name, self._noting(getattr(Tensor, name)))
        undoing.callback(nn.modules.module.register_module_parameter_registration_hook(self._on_parameter).remove)

    def are_in(self, module: nn.Module) -> bool:
        return any(_mark_of(weight) in self._marks for weight in module.parameters() if _has_values(weight))

    def _noting(self, draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @wholly_uncompiled
        @functools.wraps(draw)
        def noting(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
            drawn = draw(tensor, *args, **kwargs)
            if kwargs.get("generator") is None and self._is_unseeded(drawn):
                self._note(drawn)
            return drawn

        return noting

    def _on_parameter(self, module: nn.Module, name: str, weight: Tensor | None) -> None:
        """Finds `nn.Parameter(torch.randn(...))`, by making the draw again. TorchScript needs `randn` unwrapped."""
        if weight is None or not self._is_unseeded(weight) or torch.equal(self._state, torch.get_rng_state()):
            return
        with suppress(RuntimeError):
            for draw in (torch.randn, torch.rand):
                generator = torch.Generator().set_state(self._state)
                self._note_values(draw(weight.shape, generator=generator, device="cpu"))
        self._state = torch.get_rng_state()

    def _is_unseeded(self, tensor: Tensor) -> bool:
        return _has_values(tensor) and torch.initial_seed() == self._our_seed and len(self._marks) < _MOST_MARKS

    def _note(self, drawn: Tensor) -> None:
        with suppress(RuntimeError):  # as within vmap
            self._note_values(drawn)
        self._state = torch.get_rng_state()

    def _note_values(self, drawn: Tensor) -> None:
        mark = _mark_of(drawn)
        if mark is not None:
            self._marks.add(mark)


def _has_values(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and tensor.is_floating_point() and not tensor.is_meta


def _mark_of(tensor: Tensor) -> Hashable | None:
    """Returns the ranks of the first values, which scaling or truncating them keeps. None for a constant."""
    values = tensor.detach().reshape(-1)[:_MARKED_VALUES].tolist()
    if len(set(values)) >= _LEAST_RANKED:
        return tensor.numel(), tuple(sorted(range(len(values)), key=values.__getitem__))
    if any(value % 1 for value in values):
        return tuple(values)
    return None
