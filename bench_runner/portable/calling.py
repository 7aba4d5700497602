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
    """One input tensor of an export: its shape, its type, and the size that was measured."""

    name: str
    axes: Sequence[int | str]  # sizes, and the words batch and chunk
    measured: Sequence[int]
    dtype: torch.dtype = torch.float32
    calibrated: tuple[float, float] | None = None  # the values that int8 takes without clipping them

    def checked(self, x: Any) -> Tensor:
        """The input without its gradient. Raises if its kind, shape or type is not this argument's."""
        if not isinstance(x, Tensor):
            raise TypeError(f"{self.name} must be a torch.Tensor, not {type(x).__name__}.")
        if not self._takes_shape(x.shape):
            wanted = ", ".join(map(str, self.axes))
            raise ValueError(f"{self.name} must have the shape [{wanted}], with no empty axis, not {list(x.shape)}.")
        if x.is_floating_point() != self.dtype.is_floating_point or x.is_complex():
            raise TypeError(f"{self.name} must hold {self.dtype}, not {x.dtype}. Convert it as for the original model.")
        return x.detach()

    def _takes_shape(self, shape: Sequence[int]) -> bool:
        if len(shape) != len(self.axes):
            return False
        return all(
            size > 0 if isinstance(axis, str) else size == axis for size, axis in zip(shape, self.axes, strict=True)
        )

    def is_beyond_calibration(self, x: Tensor) -> bool:
        if self.calibrated is None:
            return False
        low, high = self.calibrated
        return not low <= x.min() <= x.max() <= high

    def sizes(self, word: str, shape: Sequence[int]) -> list[int]:
        """The sizes in `shape` of the axes that are called `word`."""
        return [size for size, axis in zip(shape, self.axes, strict=True) if axis == word]


@contextmanager
def as_measured(settings: Settings, device_type: str, with_gradients: bool = False) -> Iterator[None]:
    """Enters the measurement's contexts, whatever the caller's are. Others would change results, or compile again."""
    no_autocast = (
        torch.autocast(device_type, enabled=False) if torch.is_autocast_enabled(device_type) else nullcontext()
    )
    with ONE_AT_A_TIME, settings(), no_autocast, torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
        yield


def in_batches(program: Forward, arguments: Sequence[Argument], inputs: Sequence[Tensor]) -> Any:
    """Cuts a batch into micro-batches of the measured size, and fills the last one up with copies of its last item."""
    pairs = list(zip(arguments, inputs, strict=True))
    batched, batch = next((argument, x) for argument, x in pairs if "batch" in argument.axes)
    (size,) = batched.sizes("batch", batched.measured)
    (count,) = batched.sizes("batch", batch.shape)
    outputs = []
    for start in range(0, count, size):
        items = torch.arange(start, start + size, device=inputs[0].device).clamp(max=count - 1)
        output = program(*(_select_items(argument, x, items) for argument, x in pairs))
        outputs.append(map_tensors(partial(_first_items, count - start), output))
    return map_tensors(lambda *pieces: torch.cat(pieces), *outputs)


def _select_items(argument: Argument, x: Tensor, items: Tensor) -> Tensor:
    if "batch" not in argument.axes:
        return x
    return x.index_select(argument.axes.index("batch"), items)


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
        self.program = program
        self.arguments = arguments
        self.device = torch.device(device)
        self.settings = settings
        self.original = original
        self._in_fp32 = in_fp32
        self._may_overflow = may_overflow
        self._otherwise = otherwise
        self._splits_batches = splits_batches
        self._has_warned = False
        self.unproven_calls = 0  # that went to the original model for their values or arguments

    def __call__(self, *tensors: Tensor) -> Any:
        inputs = [argument.checked(x).to(self.device) for argument, x in zip(self.arguments, tensors, strict=True)]
        with as_measured(self.settings, self.device.type):
            return map_tensors(self._returned, self._guarded(self._route(inputs), inputs))

    def call_original(self, cause: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calls the original model with the arguments that it takes itself."""
        module = self._original_since(cause).module
        args, kwargs = map_tensors(lambda x: x.to(self.device), (args, kwargs))
        function = module.call if isinstance(module, Called) else module
        with as_measured(self.settings, self.device.type):
            return function(*args, **kwargs)

    def _guarded(self, program: Forward, inputs: Sequence[Tensor]) -> Any:
        """The program's output, or the original model's if a guard trips."""
        if any(argument.is_beyond_calibration(x) for argument, x in zip(self.arguments, inputs, strict=True)):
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
        """The model for a call that the program cannot take. It counts such calls, and warns of the first."""
        if self._in_fp32 is None:
            raise ValueError(f"The export cannot take this call. {cause}, and the model keeps a state.")
        self.unproven_calls += 1
        if self.unproven_calls == 1:
            warnings.warn(f"{cause}. Such calls run in eager PyTorch, with no speed-up.", stacklevel=5)
        return self._in_fp32

    def warm_up(self, example: Sequence[Tensor], calls: int) -> "Runner":
        """Calls the program until it has its final form, so that no later call compiles."""
        gpus = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpus):
            for _ in range(calls):
                self(*(x.clone() for x in example))
        return self

    def _returned(self, x: Tensor) -> Tensor:
        if x.dtype in (torch.float16, torch.bfloat16):
            return x.float()
        return x.clone() if x.is_cuda else x

    def _route(self, inputs: Sequence[Tensor]) -> Forward:
        """What runs inputs of these shapes: the program, the program on micro-batches, or eager PyTorch."""
        pairs = list(zip(self.arguments, (x.shape for x in inputs), strict=True))
        if all(tuple(argument.measured) == shape for argument, shape in pairs):
            return self.program
        shapes = " and ".join(str(list(shape)) for _, shape in pairs)
        batch_sizes = {size for argument, shape in pairs for size in argument.sizes("batch", shape)}
        if len(batch_sizes) > 1:
            raise ValueError(f"The inputs differ in their batch sizes: {shapes}.")
        if self._otherwise is None:
            return self.program

        measured_shapes = " and ".join(str(list(argument.measured)) for argument in self.arguments)
        built = f"The export was built for {measured_shapes}"
        if isinstance(self._otherwise, str):
            raise ValueError(f"{built}, and cannot take {shapes}: {self._otherwise}.")
        chunks = [size for argument, shape in pairs for size in argument.sizes("chunk", shape)]
        measured_chunks = [size for argument in self.arguments for size in argument.sizes("chunk", argument.measured)]
        if any(size > measured for size, measured in zip(chunks, measured_chunks, strict=True)):
            raise ValueError(f"{built}, and {shapes} is larger. Cut or resize it, or export with another chunk_size.")
        if self._splits_batches and chunks == measured_chunks:
            return lambda *tensors: in_batches(self.program, self.arguments, tensors)
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{built}. Inputs such as {shapes} run in eager PyTorch, with no speed-up.", stacklevel=3)
        return self._otherwise
