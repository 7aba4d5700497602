"""What training minimises: the task's loss, the user's own function, or a loss that the model returns."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from bench_runner.models.model import Model
from bench_runner.models.spec import MODELS_OWN_LOSS
from bench_runner.models.tasks import Generic, Separation
from bench_runner.models.user_code import import_target
from bench_runner.portable.arguments import function_of
from bench_runner.portable.outputs import dense, holds_no_numbers, is_finite, main_output, tensors_in

_ANY_OUTPUT = Generic()
_MASK = 1e4  # stands for an infinity in the default loss, whose made-up target knows nothing of the mask
_NEARLY = 0.25  # An output that is this near to its input's length was trimmed or padded, not resampled.


def needs_target(model: Model) -> bool:
    """Whether the model cannot be called with its inputs alone."""
    named = {spec.name: None for spec in model.inputs if spec.name}
    try:
        inspect.signature(function_of(model.bare_module, model.method)).bind(
            *(None for spec in model.inputs if not spec.name), **named
        )
    except TypeError:
        return not model.draws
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
        output = model.module.eval()(*((one.float() if one.is_floating_point() else one).clone() for one in inputs))
    model.module.train(was_training)
    main = main_output(output, model.output_key)
    target = model.task.make_target(x, main, generator)
    return target if target.dim() else target.expand(main.shape).contiguous()


class Objective:
    """Holds no reference to the model's weights."""

    def __init__(self, model: Model, loss: str | None, generator: torch.Generator) -> None:
        self._task, self._output_key, self._generator = model.task, model.output_key, generator
        self._is_returned = loss == MODELS_OWN_LOSS
        self._function: Callable[..., Any] | None = import_target(loss) if loss and ":" in loss else None
        self._has_chunks = "chunk" in model.inputs[0].shape
        self._is_masked: bool | None = None  # whether the output has infinities; known from the first step
        self._one: Tensor | None = None
        self.target: Tensor | None = None
        self.warnings: list[str] = []

    def __call__(self, forward: Callable[..., Any], inputs: tuple[Tensor, ...], items: Tensor | None = None) -> Tensor:
        """For a piece of a batch, `items` are its rows of `numbered`."""
        shape = inputs[0].shape if inputs else None  # before a model can change it in place
        output = forward(*inputs)
        if self._is_returned:
            return _as_loss(output)
        if self._is_masked is None:  # in the first step, which is never timed
            self._look_at(output, shape)
        if self.target is None:
            main = main_output(output, self._output_key)
            x = inputs[0]
            if items is not None:  # the same target as for the whole batch
                x, main = (_as_whole(one, items) for one in (x, main))
            self.target = self._task.make_target(x, main, self._generator).to(main.device)
            if self._function and not self.target.dim():
                self.target = self.target.expand(main.shape)
        target = self.target
        if items is not None and target.dim() and len(target) == items[0, 1]:
            target = target.narrow(0, int(items[0, 0]), len(items))
        if self._function:
            chosen = output if self._output_key is None else main_output(output, self._output_key)
            return _as_loss(self._function(chosen, target))
        return self._default_loss(output, target)

    def _default_loss(self, output: Any, target: Tensor) -> Tensor:
        """Unless `model.output` chooses one, every output that needs a gradient is trained, or its work is missed."""
        main = main_output(output, self._output_key)
        loss = self._task.loss(self._unmasked(main), target)
        if self._output_key is None and output is not main:
            for other in {
                id(x): x for x in tensors_in(output) if x.requires_grad and x is not main and x.numel()
            }.values():
                task, wanted = (self._task, target) if other.shape == main.shape else (_ANY_OUTPUT, self._one)
                assert wanted is not None
                loss = loss + task.loss(self._unmasked(dense(other)), wanted)
        return loss

    def _unmasked(self, output: Tensor) -> Tensor:
        return output.clamp(-_MASK, _MASK) if self._is_masked and output.is_floating_point() else output

    def _look_at(self, output: Any, shape: torch.Size | None) -> None:
        main = main_output(output, self._output_key)
        self._is_masked = shape is not None and not is_finite(output) and not holds_no_numbers(output)
        self._one = torch.ones((), device=main.device)
        if shape is None or not self._has_chunks or main.dim() < max(3, len(shape)):
            return
        given, returned = shape[-1], main.shape[-1]
        if returned != given and (isinstance(self._task, Separation) or abs(returned / given - 1) < _NEARLY):
            self.warnings.append(
                f"The model returns a length of {returned:,} for the {given:,} that it is given."
                + f" The loss is taken on the middle {min(returned, given):,}." * isinstance(self._task, Separation)
            )


def numbered(count: int) -> Tensor:
    """Each item's place, and their number. It is cut into pieces with the batch, and counts towards no peak."""
    return torch.from_numpy(numpy.array([(place, count) for place in range(count)]))


def _as_whole(piece: Tensor, items: Tensor) -> Tensor:
    """A stand-in with the shape that the whole batch would have."""
    return piece.detach()[:1].expand(int(items[0, 1]), *piece.shape[1:]) if piece.dim() else piece


def _as_loss(returned: Any) -> Tensor:
    """A loss comes alone, as a tuple's first single number, under `loss`, or as a mapping of terms to add up."""
    if isinstance(returned, Mapping) and "loss" not in returned:
        terms = list(tensors_in(returned))
    elif isinstance(returned, list | tuple) and (single := [x for x in tensors_in(returned) if x.numel() == 1]):
        terms = single[:1]
    else:
        terms = [main_output(returned, "loss" if isinstance(returned, Mapping) else None)]
    if not terms or any(term.numel() != 1 for term in terms):
        shapes = [list(term.shape) for term in terms]
        raise ValueError(f"A loss must be one number, but its shape is {shapes}. Check model.loss.")
    return sum(terms[1:], terms[0]).float().reshape(())
