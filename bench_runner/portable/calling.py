"""Runs an export's program on flat tensors, within the guards that say whether it holds for them."""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from bench_runner.portable.call_context import CallContext
from bench_runner.portable.outputs import is_finite, map_tensors
from bench_runner.portable.precision import Forward
from bench_runner.portable.probe import Pattern, seeded
from bench_runner.status import NotFast

# What a program takes: only the measured shapes, any that fit its arguments, or those that it does not refuse itself.
Takes = Literal["one shape", "any size", "its ranges"]
_REMEMBERED_SHAPES = 4096


class Unproven(NotFast):
    """The program does not hold for a call's values or arguments, whatever its size."""


@dataclass(frozen=True)
class Argument:
    """One input tensor of an export: its shape, its type, and the size that was measured."""

    name: str
    axes: Sequence[int | str]  # sizes, and for those that vary the words batch, chunk and size
    measured: Sequence[int]
    dtype: torch.dtype = torch.float32
    calibrated: tuple[float, float] | None = None  # the values that int8 takes without clipping them

    def takes_shape(self, shape: Sequence[int]) -> bool:
        if len(shape) != len(self.axes):
            return False
        return all(
            size > 0 if isinstance(axis, str) else size == axis for size, axis in zip(shape, self.axes, strict=True)
        )

    def is_beyond_calibration(self, x: Tensor) -> bool:
        if self.calibrated is None:
            return False
        low, high = self.calibrated
        least, most = torch.aminmax(x)
        return not low <= float(least) <= float(most) <= high

    def sizes(self, word: str, shape: Sequence[int]) -> list[int]:
        """The sizes in `shape` of the axes that are called `word`."""
        return [size for size, axis in zip(shape, self.axes, strict=True) if axis == word]


def shape_problem(arguments: Sequence[Argument], shapes: Sequence[Sequence[int]]) -> str | None:
    """Returns how these shapes fail to fit the arguments at any size, if they do."""
    pairs = list(zip(arguments, shapes, strict=True))
    for argument, shape in pairs:
        if not argument.takes_shape(shape):
            wanted = ", ".join(map(str, argument.axes))
            return f"{argument.name} must have the shape [{wanted}], with no empty axis, not {list(shape)}"
    if len({size for argument, shape in pairs for size in argument.sizes("batch", shape)}) > 1:
        return f"The inputs differ in their batch sizes: {' and '.join(str(list(shape)) for shape in shapes)}"
    return None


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
    return x[:count]


class Runner:
    """An export's program with its guards. It computes no gradients, and returns floats as fp32."""

    def __init__(
        self,
        program: Forward,
        arguments: Sequence[Argument],
        context: CallContext,
        takes: Takes = "one shape",
        runs_side_by_side: bool = False,
        is_outside_torch: bool = False,
        computes_in_half: bool = False,
        may_overflow: bool = False,
        changes_inputs: bool = False,
    ) -> None:
        """A program that `is_outside_torch` is wholly in a runtime on the CPU, and needs none of the context."""
        self.program = program
        self.arguments = arguments
        self.context = context
        self.takes = takes
        self.unproven_calls = 0  # that `load` gave to the original model for their values or arguments
        self._is_outside_torch = is_outside_torch
        self._converts_output = computes_in_half or context.device.type == "cuda"
        self._may_overflow = may_overflow
        self.changes_inputs = changes_inputs
        self._is_calibrated = any(argument.calibrated for argument in arguments)
        self._lock: AbstractContextManager[object] = threading.RLock()
        if runs_side_by_side:
            self._lock = nullcontext()
        self._fitting_shapes = {tuple(tuple(argument.measured) for argument in arguments)}

    def __call__(self, *inputs: Tensor) -> Any:
        """Takes tensors on the program's device that want no gradient. Raises NotFast unless it holds for them."""
        try:
            self._require_shapes(inputs)
            if self._is_calibrated and any(map(Argument.is_beyond_calibration, self.arguments, inputs)):
                raise Unproven("An input lies outside the range that int8 was calibrated on")
            if not self.changes_inputs:
                return self._run(inputs)
            copies = [x.clone() for x in inputs]  # If a guard trips, the model's own code needs them as they were.
            output = self._run(copies)
            for x, changed in zip(inputs, copies, strict=True):
                x.copy_(changed)
            return output
        except (NotFast, torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            raise Unproven(str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__) from error

    def warm_up(self, examples: Sequence[Sequence[Pattern]], calls: int) -> None:
        """Calls the program on each example until it has its final form, so that no later call compiles."""
        device = self.context.device
        with seeded(device):
            for example in list(examples) * calls:
                with suppress(NotFast):
                    self._run([pattern.tensor(device, torch.float32) for pattern in example])

    def _require_shapes(self, inputs: Sequence[Tensor]) -> None:
        shapes = tuple([x.shape for x in inputs])
        if shapes in self._fitting_shapes:
            return
        if self.takes == "one shape":
            measured = " and ".join(dict.fromkeys(str(list(argument.measured)) for argument in self.arguments))
            raise NotFast(f"The export was built for {measured}, and the input has another shape")
        if shape_problem(self.arguments, shapes):
            wanted = " and ".join(f"[{', '.join(map(str, argument.axes))}]" for argument in self.arguments)
            raise NotFast(f"The export was built for {wanted}, and the input has another shape")
        if len(self._fitting_shapes) < _REMEMBERED_SHAPES:
            self._fitting_shapes.add(shapes)

    def _run(self, inputs: Sequence[Tensor]) -> Any:
        if self._is_outside_torch:
            with self._lock:
                output = self._returned(self.program(*inputs))
        else:
            with self.context.entered(), self._lock:
                output = self._returned(self.program(*inputs))
        if self._may_overflow and not is_finite(output):
            raise Unproven("The result is not finite in fp16")
        return output

    def _returned(self, output: Any) -> Any:
        if self._converts_output:
            return map_tensors(_in_fp32_and_kept, output)
        return output


def _in_fp32_and_kept(x: Tensor) -> Tensor:
    if x.dtype in (torch.float16, torch.bfloat16):
        return x.float()
    if x.is_cuda:
        return x.clone()  # A CUDA graph writes over its output in the next call.
    return x
