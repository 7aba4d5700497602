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

from bench_runner.portable.arguments import Called
from bench_runner.portable.outputs import is_finite, map_tensors
from bench_runner.portable.precision import Forward, taking
from bench_runner.portable.storage import SavedModel

Settings = Callable[[], AbstractContextManager[Any]]
ONE_AT_A_TIME = threading.RLock()  # The switches are the whole process's, and a runtime's session has one input.


@dataclass(frozen=True)
class Argument:
    name: str
    axes: Sequence[int | str]  # sizes, and the words batch and chunk
    measured: Sequence[int]
    dtype: torch.dtype = torch.float32
    calibrated: tuple[float, float] | None = None  # the values that int8 takes without clipping them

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
        return x.detach()

    def is_beyond_calibration(self, x: Tensor) -> bool:
        return self.calibrated is not None and not self.calibrated[0] <= x.min() <= x.max() <= self.calibrated[1]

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
        in_fp32: SavedModel | None = None,
        may_overflow: bool = False,
    ) -> None:
        """`otherwise` is for a program of one shape: what runs a smaller input, or why nothing can.

        `in_fp32` runs an input that the program was not proven for. A model with a state cannot have one.
        """
        self.program, self.arguments, self.device, self.settings = program, arguments, torch.device(device), settings
        self.original, self._in_fp32, self._may_overflow = original, in_fp32, may_overflow
        self._otherwise, self._splits_batches, self._has_warned = otherwise, splits_batches, False
        self.unproven_calls = 0  # that went to the original model for their values or arguments

    def __call__(self, *given: Tensor) -> Any:
        inputs = [one.checked(x).to(self.device) for one, x in zip(self.arguments, given, strict=True)]
        with as_measured(self.settings, self.device.type):
            return map_tensors(self._returned, self._guarded(self._route(inputs), inputs))

    def call_original(self, cause: str, given: Sequence[Any], named: dict[str, Any]) -> Any:
        """With the model's own arguments."""
        module = self._original_since(cause).module
        given, named = map_tensors(lambda x: x.to(self.device), (given, named))
        with as_measured(self.settings, self.device.type):
            return (module.call if isinstance(module, Called) else module)(*given, **named)

    def _guarded(self, program: Forward, inputs: Sequence[Tensor]) -> Any:
        if any(one.is_beyond_calibration(x) for one, x in zip(self.arguments, inputs, strict=True)):
            cause = "An input lies outside the range that int8 was calibrated on"
        else:
            try:
                output = program(*inputs)
            except Exception as error:
                if self._otherwise is None or self._in_fp32 is None or isinstance(error, torch.OutOfMemoryError):
                    raise
                cause = str(error).strip().partition("\n")[0].rstrip(".")
            else:
                if not self._may_overflow or is_finite(output):
                    return output
                cause = "The result is not finite in fp16"
        return taking(self._original_since(cause), torch.float32)(*inputs)

    def _original_since(self, cause: str) -> SavedModel:
        if self._in_fp32 is None:
            raise ValueError(f"The export cannot take this call. {cause}, and the model keeps a state.")
        self.unproven_calls += 1
        if self.unproven_calls == 1:
            warnings.warn(f"{cause}. Such calls run in eager PyTorch, with no speed-up.", stacklevel=5)
        return self._in_fp32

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
