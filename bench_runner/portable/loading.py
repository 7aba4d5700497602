"""What an export's `load` returns: its program, with the saved original for the calls that it does not take."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from bench_runner.portable.arguments import Called
from bench_runner.portable.binding import Binder, Binding, Keywords, asking_for_a_dict
from bench_runner.portable.call_counts import CallCounts
from bench_runner.portable.calling import Argument, Runner, Unproven, in_batches, shape_problem
from bench_runner.portable.outputs import map_tensors
from bench_runner.portable.precision import placed
from bench_runner.portable.storage import SavedModel
from bench_runner.status import NotFast

STATEFUL = "the model keeps a state from one call to the next"


class LoadedModel:
    """Takes the arguments of the model's own `forward`, and returns what the measured module does."""

    def __init__(
        self,
        runner: Runner,
        binding: Binding,
        keywords: Keywords,
        original: SavedModel,
        in_fp32: SavedModel | None,
        splits_batches: bool = False,
    ) -> None:
        """`in_fp32` runs the calls that the program does not take. A model with a state cannot have one."""
        self.runner = runner
        self.original = original
        self.form = binding.form
        self.counts = CallCounts()
        self._implied = binding.implied
        self._keywords = keywords
        self._binder = Binder(binding, keywords, [argument.dtype for argument in runner.arguments])
        self._device = runner.context.device
        self._in_fp32 = in_fp32
        self._splits_batches = splits_batches

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        as_dict = asking_for_a_dict(self._keywords, kwargs)
        if as_dict:
            output = self(*args, **as_dict)
            return tuple(output.values()) if isinstance(output, Mapping) else (output,)
        kwargs = self._implied | kwargs
        inputs = None
        try:
            inputs = list(map(self._checked, self.runner.arguments, self._binder.tensors(args, kwargs)))
            output = self._run(inputs)
        except NotFast as refusal:
            return self._call_original(refusal, inputs, args, kwargs)
        self.counts.note_fast()
        return output

    def _checked(self, argument: Argument, x: object) -> Tensor:
        """Returns the input on the device and without its gradient. Raises if it is not of the argument's kind."""
        if not isinstance(x, Tensor):
            raise TypeError(f"{argument.name} must be a torch.Tensor, not {type(x).__name__}.")
        if x.dtype is not argument.dtype:
            if x.is_floating_point() != argument.dtype.is_floating_point:
                raise TypeError(
                    f"{argument.name} must hold {argument.dtype}, not {x.dtype}. Convert it as for the original model."
                )
            if not x.is_floating_point():
                raise Unproven(f"{argument.name} has another type than {argument.dtype}")
        if x.requires_grad:
            x = x.detach()
        if x.device != self._device:
            return x.to(self._device)
        return x

    def _run(self, inputs: Sequence[Tensor]) -> Any:
        if self._splits_batches and self._differs_in_batch_only(inputs):
            return in_batches(self.runner, self.runner.arguments, inputs)
        return self.runner(*inputs)

    def _differs_in_batch_only(self, inputs: Sequence[Tensor]) -> bool:
        arguments = self.runner.arguments
        shapes = [list(x.shape) for x in inputs]
        if shapes == [argument.measured for argument in arguments] or shape_problem(arguments, shapes):
            return False
        return all(
            axis == "batch" or size == measured
            for argument, shape in zip(arguments, shapes, strict=True)
            for axis, size, measured in zip(argument.axes, shape, argument.measured, strict=True)
        )

    def _call_original(
        self, refusal: NotFast, inputs: Sequence[Tensor] | None, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Counts a call that the program does not take, and gives it to the saved model. `inputs` are its tensors."""
        if self._in_fp32 is None:
            raise ValueError(f"The export cannot take this call. {refusal}, and {STATEFUL}.") from refusal.__cause__
        is_first = self.counts.note_original(str(refusal))
        if isinstance(refusal, Unproven):
            self.runner.unproven_calls += 1
        with self.runner.context.entered():
            module = self._in_fp32.module
            function = module.call if isinstance(module, Called) else module
            args, kwargs = map_tensors(self._as_for_original, (args, kwargs))
            try:
                output = function(*args, **kwargs)
            except Exception as error:
                problem = inputs and shape_problem(self.runner.arguments, [x.shape for x in inputs])
                if problem:
                    raise ValueError(f"{problem}.") from error
                raise
        if is_first and not refusal.is_by_choice:
            warnings.warn(f"{refusal}. Such calls run in eager PyTorch, with no speed-up.", stacklevel=3)
        return output

    def _as_for_original(self, x: Tensor) -> Tensor:
        placed_x: Tensor = placed(x.to(self._device), torch.float32)
        return placed_x
