"""Makes a program that was built for one shape take what the original model takes."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .outputs import map_tensors
from .precision import Forward
from .storage import SavedModel

Settings = Callable[[], AbstractContextManager[Any]]
ONE_AT_A_TIME = threading.RLock()  # The switches are the whole process's, and a runtime's session has one input.


@dataclass(frozen=True)
class Argument:
    name: str
    axes: Sequence[int | str]  # sizes, and the words batch and chunk
    measured: Sequence[int]
    dtype: torch.dtype = torch.float32

    def checked(self, x: Any) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"{self.name} must be a torch.Tensor, not {type(x).__name__}.")
        if x.dim() != len(self.axes) or not all(
            size == axis or (size and isinstance(axis, str)) for size, axis in zip(x.shape, self.axes, strict=True)
        ):
            wanted = ", ".join(map(str, self.axes))
            raise ValueError(f"{self.name} must have the shape [{wanted}], with no empty axis, not {list(x.shape)}.")
        if x.is_floating_point() != self.dtype.is_floating_point or x.is_complex():
            raise TypeError(f"{self.name} must hold {self.dtype}, not {x.dtype}. Convert it as for the original model.")
        return x.detach() if x.is_floating_point() else x.to(self.dtype)

    def sizes(self, word: str, shape: Sequence[int]) -> list[int]:
        return [size for size, axis in zip(shape, self.axes, strict=True) if axis == word]


@contextmanager
def as_measured(settings: Settings, device_type: str, with_gradients: bool = False) -> Iterator[None]:
    """Whatever contexts the caller is in. Another one would give other results, or compile the model again."""
    plain = torch.autocast(device_type, enabled=False) if torch.is_autocast_enabled(device_type) else nullcontext()
    with ONE_AT_A_TIME, settings(), plain, torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
        yield


def in_batches(program: Forward, arguments: Sequence[Argument], inputs: Sequence[Tensor]) -> Any:
    """Cuts a batch into pieces of the measured size, and fills the last one up with copies of its last item."""
    pairs = list(zip(arguments, inputs, strict=True))
    size, count = next(
        (*one.sizes("batch", one.measured), *one.sizes("batch", x.shape)) for one, x in pairs if "batch" in one.axes
    )
    outputs = []
    for start in range(0, count, size):
        items = torch.arange(start, start + size, device=inputs[0].device).clamp(max=count - 1)
        piece = [x.index_select(one.axes.index("batch"), items) if "batch" in one.axes else x for one, x in pairs]
        outputs.append(map_tensors(partial(_first_items, count - start), program(*piece)))
    return map_tensors(lambda *pieces: torch.cat(pieces), *outputs)


def _first_items(count: int, x: Tensor) -> Tensor:
    return x[:count].clone()  # A CUDA graph writes over its output in the next call.


class Runner:
    """The exported model. It computes no gradients, and returns floats as fp32."""

    def __init__(
        self,
        program: Forward,
        arguments: Sequence[Argument],
        device: str,
        settings: Settings,
        original: SavedModel,
        otherwise: Forward | str | None = None,
        splits_batches: bool = False,
    ) -> None:
        """`otherwise` is for a program of one shape: what runs a smaller input, or why nothing can."""
        self.program, self.arguments, self.device, self.settings = program, arguments, torch.device(device), settings
        self.original = original
        self._otherwise, self._splits_batches, self._has_warned = otherwise, splits_batches, False

    def __call__(self, *given: Tensor, **named: Tensor) -> Any:
        inputs = self._ordered(given, named)
        with as_measured(self.settings, self.device.type):
            return map_tensors(self._returned, self._route(inputs)(*(x.to(self.device) for x in inputs)))

    def warm_up(self, example: Sequence[Tensor], calls: int) -> "Runner":
        """So that no later call compiles."""
        with torch.random.fork_rng([self.device] * (self.device.type == "cuda")):
            for _ in range(calls):
                self(*(x.clone() for x in example))
        return self

    def _returned(self, x: Tensor) -> Tensor:
        if x.dtype in (torch.float16, torch.bfloat16):
            return x.float()
        return x.clone() if x.is_cuda else x

    def _ordered(self, given: Sequence[Tensor], named: dict[str, Tensor]) -> list[Tensor]:
        names = [one.name for one in self.arguments]
        if len(given) > len(names) or set(named) != set(names[len(given) :]):
            got = ", ".join([f"{len(given)} by position", *named])
            raise TypeError(f"The export takes {', '.join(names)}, as it was measured with, and got {got}.")
        values = dict(zip(names, given, strict=False)) | named
        return [one.checked(values[one.name]) for one in self.arguments]

    def _route(self, inputs: Sequence[Tensor]) -> Forward:
        pairs = list(zip(self.arguments, (x.shape for x in inputs), strict=True))
        if all(tuple(one.measured) == shape for one, shape in pairs):
            return self.program
        shapes = " and ".join(str(list(shape)) for _, shape in pairs)
        if len({size for one, shape in pairs for size in one.sizes("batch", shape)}) > 1:
            raise ValueError(f"The inputs differ in their batch sizes: {shapes}.")
        if self._otherwise is None:
            return self.program
        built = f"The export was built for {' and '.join(str(list(one.measured)) for one in self.arguments)}"
        if isinstance(self._otherwise, str):
            raise ValueError(f"{built}, and cannot take {shapes}: {self._otherwise}.")
        chunks = [
            pair
            for one, shape in pairs
            for pair in zip(one.sizes("chunk", shape), one.sizes("chunk", one.measured), strict=True)
        ]
        if any(own > measured for own, measured in chunks):
            raise ValueError(f"{built}, and {shapes} is larger. Cut or resize it, or export with another chunk_size.")
        if self._splits_batches and all(own == measured for own, measured in chunks):
            return lambda *own: in_batches(self.program, self.arguments, own)
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{built}. Inputs such as {shapes} run in eager PyTorch, with no speed-up.", stacklevel=3)
        return self._otherwise
