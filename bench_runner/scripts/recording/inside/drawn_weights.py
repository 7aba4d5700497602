"""Tells weights that are random in each run from those that the script loads or seeds.

We seed the script, so that it makes the same calls each time. What it draws under our seed, it would draw anew alone.
"""

import functools
import sys
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from bench_runner.portable.wrapping import replace, wholly_uncompiled

_MARKED_VALUES = 16
_LEAST_RANKED = 12  # Fewer values may have the same ranks by chance.
_MOST_MARKS = 2**17
_GENERATOR_DRAWS = ("normal", "standard_normal", "uniform", "random")
_GLOBAL_DRAWS = (*_GENERATOR_DRAWS, "randn", "rand", "random_sample")


class DrawnWeights:
    def __init__(self, our_seed: int, undoing: ExitStack) -> None:
        self._our_seed = our_seed
        self._marks: set[Hashable] = set()
        self._state = torch.get_rng_state()
        for name in ("uniform_", "normal_"):  # which all of nn.init ends in
            replace(undoing, Tensor, name, self._noting(getattr(Tensor, name)))
        undoing.callback(nn.modules.module.register_module_parameter_registration_hook(self._on_parameter).remove)
        self._has_our_numpy_seed = _first_key_of_numpy() == our_seed
        if "numba" not in sys.modules:  # It knows NumPy's functions by their identity.
            self._watch_numpy(undoing)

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

    def _watch_numpy(self, undoing: ExitStack) -> None:
        set_seed = numpy.random.seed
        make_generator = numpy.random.default_rng
        methods = {name: self._noting_array(getattr(numpy.random.Generator, name), False) for name in _GENERATOR_DRAWS}
        unseeded_generator = type("Generator", (numpy.random.Generator,), methods)

        def seed(seed: Any = None) -> None:
            self._has_our_numpy_seed = seed is None
            set_seed(seed)

        def default_rng(seed: Any = None) -> Any:
            generator = make_generator(seed)
            if seed is None:
                return unseeded_generator(generator.bit_generator)
            return generator

        functions = {name: self._noting_array(getattr(numpy.random, name), True) for name in _GLOBAL_DRAWS}
        for name, function in (functions | {"seed": seed, "default_rng": default_rng}).items():
            function.__module__ = "numpy.random"  # so that a pickle names it, and does not hold it
            function.__qualname__ = name
            replace(undoing, numpy.random, name, wholly_uncompiled(function))

    def _noting_array(self, draw: Callable[..., Any], is_global: bool) -> Callable[..., Any]:
        def noting(*args: Any, **kwargs: Any) -> Any:
            drawn = draw(*args, **kwargs)
            is_unseeded = self._has_our_numpy_seed or not is_global
            if is_unseeded and isinstance(drawn, numpy.ndarray) and len(self._marks) < _MOST_MARKS:
                self._note_values(torch.from_numpy(drawn))
                if drawn.size < _LEAST_RANKED:  # which is marked by its values
                    self._note_values(torch.from_numpy(drawn).float())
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


def _first_key_of_numpy() -> int:
    """Returns the seed of NumPy's global generator, if nothing was drawn since."""
    return int(numpy.random.get_state(legacy=False)["state"]["key"][0])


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
