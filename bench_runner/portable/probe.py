"""One small synthetic call, with what the exported module gave for it.

The same weights do not make the same model. Its code, its activations and its library may differ.
"""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from bench_runner.portable.arguments import CallForm
from bench_runner.portable.outputs import dense, named_values

_KEPT_VALUES = 251  # of each output. A prime, so that they do not all lie in one column.
_HALF_TOLERANCE = 0.1


class Pattern(NamedTuple):
    """A tensor whose values repeat."""

    shape: tuple[int, ...]
    values: Tensor

    def tensor(self, device: torch.device, float_type: torch.dtype) -> Tensor:
        count = math.prod(self.shape)
        repeated = self.values.repeat(math.ceil(count / max(1, len(self.values))))
        dtype = float_type if repeated.is_floating_point() else repeated.dtype
        return repeated[:count].reshape(self.shape).to(device, dtype)


class Excerpt(NamedTuple):
    """Some of an output tensor's values."""

    shape: tuple[int, ...]
    values: Tensor

    @classmethod
    def of(cls, x: Tensor) -> "Excerpt":
        x = dense(x.detach())
        flat = (torch.view_as_real(x) if x.is_complex() else x).reshape(-1)
        count = min(len(flat), _KEPT_VALUES)
        places = torch.arange(count) * len(flat) // max(1, count)
        return cls(tuple(x.shape), flat[places.to(x.device)].to("cpu", torch.float64))

    def error(self, expected: "Excerpt") -> float:
        if self.shape != expected.shape:
            return math.inf
        is_finite = expected.values.isfinite()
        if not torch.equal(self.values.isfinite(), is_finite):
            return math.inf
        wanted = expected.values[is_finite]
        return float((self.values[is_finite] - wanted).norm() / wanted.norm().clamp(min=1e-6))


def excerpts_of(output: Any) -> dict[str, Excerpt]:
    return {name: Excerpt.of(x) for name, x in named_values(output)}


def random_states(device: torch.device) -> str:
    """Returns the states of the global generators, as text that is equal until one of them draws."""
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    _, key, *position = numpy.random.get_state()
    return repr((random.getstate(), list(key), position, [state.tolist() for state in states]))


@contextmanager
def seeded(device: torch.device) -> Iterator[None]:
    """Seeds the global generators, and puts them back afterwards."""
    python_state = random.getstate()
    numpy_state = numpy.random.get_state()
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(0)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index or 0].manual_seed(0)
        random.seed(0)
        numpy.random.seed(0)
        try:
            yield
        finally:
            random.setstate(python_state)
            numpy.random.set_state(numpy_state)


@dataclass(frozen=True)
class Probe:
    form: CallForm
    inputs: Sequence[Pattern]
    expected: Mapping[str, Excerpt]
    tolerances: Mapping[str, float]

    def tensors(self, device: torch.device, float_type: torch.dtype) -> list[Tensor]:
        return [pattern.tensor(device, float_type) for pattern in self.inputs]

    def output_of(self, forward: Callable[..., Any], device: torch.device, float_type: torch.dtype) -> Any:
        args, kwargs = self.form.filled(self.tensors(device, float_type))
        with seeded(device):
            return forward(*args, **kwargs)

    def difference(self, output: Any, float_type: torch.dtype) -> str | None:
        """Returns how the output is not the exported module's. It may lack parts, as in another release."""
        found = excerpts_of(output)
        if self.expected and not found:
            return "it returns no tensor"
        for name, excerpt in found.items():
            if name not in self.expected:
                return f"its output has a part that the export's lacks: {name or 'a bare tensor'}"
            tolerance = self.tolerances[name]
            if float_type in (torch.float16, torch.bfloat16):
                tolerance = max(tolerance, _HALF_TOLERANCE)
            error = excerpt.error(self.expected[name])
            if error > tolerance:
                return f"with the same weights it gives another {name or 'result'} (relative error {error:.2g})"
        return None
