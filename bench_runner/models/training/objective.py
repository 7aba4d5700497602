"""What training minimises: the task's loss, the user's own function, or a loss that the model returns."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from bench_runner.models.imports.user_code import import_target
from bench_runner.models.model import Model, fp32_copies
from bench_runner.models.spec import MODELS_OWN_LOSS
from bench_runner.models.tasks import Generic, Separation
from bench_runner.portable.arguments import function_of
from bench_runner.portable.outputs import dense, holds_no_numbers, is_finite, main_output, tensors_in

_ANY_OUTPUT = Generic()
_MASK = 1e4  # stands for an infinity in the default loss, whose made-up target knows nothing of the mask
_NEARLY = 0.25  # An output that is this near to its input's length was trimmed or padded, not resampled.


def needs_target(model: Model) -> bool:
    """Whether the model cannot be called with its inputs alone."""
    args = [None for spec in model.inputs if not spec.name]
    kwargs = {spec.name: None for spec in model.inputs if spec.name}
    try:
        inspect.signature(function_of(model.bare_module, model.method)).bind(*args, **kwargs)
    except TypeError:
        return not model.sampler
    except ValueError:  # TorchScript has no signature.
        pass
    return False


def target_in_advance(model: Model, inputs: tuple[Tensor, ...], generator: torch.Generator) -> Tensor:
    """The target for a model that takes it as an argument, so that no output is at hand to shape it by."""
    x = inputs[0]
    if model.audio and model.audio.stems:
        return model.task.noise((len(x), model.audio.stems, *x.shape[1:]), generator)
    if needs_target(model):
        return model.task.make_target(x, model.task.expected_output(x), generator)
    was_training = model.module.training
    with torch.no_grad():
        output = model.module.eval()(*fp32_copies(inputs))
    model.module.train(was_training)
    main = main_output(output, model.output_key)
    target = model.task.make_target(x, main, generator)
    if not target.dim():
        target = target.expand(main.shape).contiguous()
    return target


class Objective:
    """Runs a forward pass and returns its loss. It holds no reference to the model's weights.

    Unless `target` is set from outside, a synthetic one is made in the first call.
    """

    def __init__(self, model: Model, loss: str | None, generator: torch.Generator) -> None:
        self._task = model.task
        self._output_key = model.output_key
        self._generator = generator
        self._model_returns_loss = loss == MODELS_OWN_LOSS
        self._loss_function: Callable[..., Any] | None = None
        if loss and ":" in loss:
            self._loss_function = import_target(loss)
        self._has_chunks = "chunk" in model.inputs[0].shape
        self._is_masked: bool | None = None  # whether the output has infinities; known from the first step
        self._other_outputs_target: Tensor | None = None  # for outputs of another shape than the main one
        self.target: Tensor | None = None
        self.warnings: list[str] = []

    def __call__(self, forward: Callable[..., Any], inputs: tuple[Tensor, ...], items: Tensor | None = None) -> Tensor:
        """The loss of `forward(*inputs)`. For a micro-batch, `items` are its rows of `batch_positions`."""
        input_shape = inputs[0].shape if inputs else None  # before a model can change it in place
        output = forward(*inputs)
        if self._model_returns_loss:
            return _as_loss(output)
        if self._is_masked is None:  # in the first step, which is never timed
            self._inspect_first_output(output, input_shape)
        if self.target is None:
            self.target = self._make_target(inputs[0], output, items)
        target = self.target
        if items is not None and target.dim() and len(target) == items[0, 1]:
            target = target.narrow(0, int(items[0, 0]), len(items))
        if not self._loss_function:
            return self._default_loss(output, target)
        if self._output_key is not None:
            output = main_output(output, self._output_key)
        return _as_loss(self._loss_function(output, target))

    def _make_target(self, x: Tensor, output: Any, items: Tensor | None) -> Tensor:
        """A synthetic target. From a micro-batch, it is the one that the whole batch would get."""
        main = main_output(output, self._output_key)
        if items is not None:
            x = _as_whole_batch(x, items)
            main = _as_whole_batch(main, items)
        target = self._task.make_target(x, main, self._generator).to(main.device)
        if self._loss_function and not target.dim():
            target = target.expand(main.shape)
        return target

    def _default_loss(self, output: Any, target: Tensor) -> Tensor:
        """The task's loss, summed over every output that needs a gradient, or its backward pass would be missed.

        If `model.output` chooses an output, only that one counts.
        """
        main = main_output(output, self._output_key)
        loss = self._task.loss(self._unmasked(main), target)
        if self._output_key is not None or output is main:
            return loss
        others = {id(x): x for x in tensors_in(output) if x.requires_grad and x is not main and x.numel()}
        for other in others.values():
            if other.shape == main.shape:
                loss = loss + self._task.loss(self._unmasked(dense(other)), target)
            else:
                assert self._other_outputs_target is not None
                loss = loss + _ANY_OUTPUT.loss(self._unmasked(dense(other)), self._other_outputs_target)
        return loss

    def _unmasked(self, output: Tensor) -> Tensor:
        if self._is_masked and output.is_floating_point():
            return output.clamp(-_MASK, _MASK)
        return output

    def _inspect_first_output(self, output: Any, input_shape: torch.Size | None) -> None:
        """Notes whether the output is masked, and warns if it is trimmed or padded."""
        main = main_output(output, self._output_key)
        self._is_masked = input_shape is not None and not is_finite(output) and not holds_no_numbers(output)
        self._other_outputs_target = torch.ones((), device=main.device)
        if input_shape is None or not self._has_chunks or main.dim() < max(3, len(input_shape)):
            return
        input_length = input_shape[-1]
        output_length = main.shape[-1]
        if output_length == input_length:
            return
        warning = f"The model returns a length of {output_length:,} for the {input_length:,} that it is given."
        if isinstance(self._task, Separation):
            self.warnings.append(f"{warning} The loss is taken on the middle {min(output_length, input_length):,}.")
        elif abs(output_length / input_length - 1) < _NEARLY:
            self.warnings.append(warning)


def batch_positions(count: int) -> Tensor:
    """A row for each item of a batch, with the item's index and the batch size.

    It is split into micro-batches along with the batch. numpy owns its memory, so it counts towards no peak.
    """
    return torch.from_numpy(numpy.array([(index, count) for index in range(count)]))


def _as_whole_batch(micro_batch: Tensor, items: Tensor) -> Tensor:
    """A stand-in with the shape that the whole batch would have."""
    if not micro_batch.dim():
        return micro_batch
    batch_size = int(items[0, 1])
    return micro_batch.detach()[:1].expand(batch_size, *micro_batch.shape[1:])


def _as_loss(returned: Any) -> Tensor:
    """The fp32 scalar that a model or a loss function means by what it returned."""
    terms = _loss_terms(returned)
    if not terms or any(term.numel() != 1 for term in terms):
        shapes = [list(term.shape) for term in terms]
        raise ValueError(f"A loss must be one number, but its shape is {shapes}. Check model.loss.")
    return sum(terms[1:], terms[0]).float().reshape(())


def _loss_terms(returned: Any) -> list[Tensor]:
    """The terms to add up. A loss comes alone, as a tuple's first scalar, under `loss`, or as a mapping of terms."""
    if isinstance(returned, Mapping):
        if "loss" in returned:
            return [main_output(returned, "loss")]
        return list(tensors_in(returned))
    if isinstance(returned, list | tuple):
        scalars = [x for x in tensors_in(returned) if x.numel() == 1]
        if scalars:
            return scalars[:1]
    return [main_output(returned, None)]
