"""A user's own training step, in an exported setting."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, update_wrapper, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from bench_runner.portable.accumulation import micro_batches
from bench_runner.portable.arguments import tensors_within
from bench_runner.portable.call_context import CallContext
from bench_runner.portable.checkpointing import checkpoint_blocks
from bench_runner.portable.compiling import begin_step
from bench_runner.portable.entry_points import Unchanged
from bench_runner.portable.fp16 import make_scaler, master_of, scaled_update
from bench_runner.portable.layout import weights_to_channels_last
from bench_runner.portable.outputs import map_tensors
from bench_runner.portable.precision import Forward, in_autocast, placed, taking, weights_to
from bench_runner.portable.whole_step import WholeStep
from bench_runner.status import OTHER_STATISTICS

Build = Callable[[nn.Module, tuple[Any, ...]], Forward]  # puts a module into the mode, for calls like this one


@dataclass(frozen=True)
class Numbers:
    """How a step computes: its types, its layout, and its ways to save memory."""

    device_type: str
    weights: torch.dtype = torch.float32
    autocast: torch.dtype | None = None
    channels_last: bool = False
    loss_scale: float | None = None  # for fp16. None is dynamic.
    accumulate: int = 1  # the micro-batches of a batch
    checkpointing: float = 0.0  # the share of the repeated blocks
    fused: bool = False


class TrainingStep:
    """A call is one whole step, and returns its loss. `scaler` is fp16's GradScaler, for your checkpoints."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_of: Callable[..., Tensor],
        numbers: Numbers,
        context: CallContext,
        build: Build,
    ) -> None:
        self._model = model
        self._optimizer = optimizer
        self._loss_of = loss_of
        self._numbers = numbers
        self._context = context
        self._build = build
        self._norms = [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]
        _check_accumulation(self._norms, numbers)
        self._masters = _convert(model, optimizer, numbers)
        is_fp16 = torch.float16 in (numbers.weights, numbers.autocast)
        self.scaler = make_scaler(numbers.device_type, numbers.loss_scale, enabled=is_fp16)
        self._eager = in_autocast(model, numbers.device_type, numbers.autocast) if numbers.autocast else model
        self._program: Forward | None = None
        self._first_call: object = None  # what the program was built for

    def __call__(self, *batch: Any, **named: Any) -> Tensor:
        numbers = self._numbers
        _check_accumulation(self._norms, numbers)
        with self._context.entered(with_gradients=True):
            begin_step()
            forward = taking(self._forward, numbers.weights, numbers.channels_last)
            losses = []
            for share, (args, kwargs) in micro_batches((batch, named), numbers.accumulate):
                loss = self._loss_of(forward, *args, **kwargs)
                if share != 1:
                    loss = share * loss
                self.scaler.scale(loss).backward()
                losses.append(loss.detach().clone())  # The next replay of a CUDA graph overwrites its output.
            # A scaler that is not enabled only steps the optimizer.
            scaled_update(
                self._optimizer,
                self.scaler,
                numbers.loss_scale,
                weights=list(self._masters),
                masters=list(self._masters.values()),
                frees_gradients=True,
            )
            self._optimizer.zero_grad()
        return sum(losses[1:], losses[0])

    def _forward(self, *inputs: Any, **named: Any) -> Any:
        """Runs the first call's shapes in the mode. Others, such as a short last batch, run eagerly."""
        shapes = (x.shape for x in tensors_within((inputs, named)))
        call = (self._model.training, *named, *shapes)
        if self._program is None:
            self._program = self._build(self._model, inputs)
            self._first_call = call
        if call == self._first_call:
            return self._program(*inputs, **named)
        with torch.compiler.set_stance("force_eager"):
            return self._eager(*inputs, **named)


class OwnTrainingStep:
    """A function that does a whole step itself, called in the setting. Between its calls the model stays plain."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        step: Callable[..., Any],
        numbers: Numbers,
        context: CallContext,
        build: Build,
        parts: Sequence[str] | None,
    ) -> None:
        """`parts` names the modules that get a program each. With None, `build` changes the whole model in place."""
        update_wrapper(self, step, updated=())  # Lightning reads the signature of a `training_step`.
        self._model = model
        self._numbers = numbers
        self._context = context
        self._norms = [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]
        _check_accumulation(self._norms, numbers)
        _convert(model, optimizer, numbers)
        if parts is None:
            with context.entered(with_gradients=True):
                build(model, ())
        self._programs = {part: _built_in_first_call(part, build) for part in map(model.get_submodule, parts or ())}
        self._step = WholeStep(step, model, numbers.device_type, numbers.autocast, numbers.accumulate)
        self._first_call: object = None

    def __call__(self, *batch: Any, **named: Any) -> Any:
        numbers = self._numbers
        _check_accumulation(self._norms, numbers)
        if numbers.weights != torch.float32 or numbers.channels_last:
            place = partial(placed, dtype=numbers.weights, channels_last=numbers.channels_last)
            batch, named = map_tensors(place, (batch, named))
        call = (self._model.training, *(x.shape for x in tensors_within((batch, named))))
        self._first_call = self._first_call or call
        # Other shapes, such as those of a short last batch, run eagerly.
        mode = self._redirected() if call == self._first_call else torch.compiler.set_stance("force_eager")
        with self._context.entered(with_gradients=True), mode:
            return self._step(*batch, **named)

    @contextmanager
    def _redirected(self) -> Iterator[None]:
        """Sends the calls of the parts to their programs meanwhile."""
        with ExitStack() as undo:
            for part, program in self._programs.items():
                attributes = vars(part)
                if "forward" in attributes:
                    undo.callback(attributes.update, forward=attributes["forward"])
                else:
                    undo.callback(attributes.pop, "forward")
                attributes["forward"] = program
            yield


def _built_in_first_call(part: nn.Module, build: Build) -> Forward:
    original = Unchanged(part)
    program: Forward | None = None

    @wraps(part.forward)
    def forward(*inputs: Any, **named: Any) -> Any:
        nonlocal program
        if program is None:
            program = build(original, inputs)
        return program(*inputs, **named)

    return forward


def _check_accumulation(norms: Sequence[_BatchNorm], numbers: Numbers) -> None:
    if numbers.accumulate > 1 and any(layer.training or layer.running_mean is None for layer in norms):
        raise ValueError(f"This export accumulates over {numbers.accumulate} pieces of a batch. {OTHER_STATISTICS}")


def _convert(model: nn.Module, optimizer: torch.optim.Optimizer | None, numbers: Numbers) -> dict[Tensor, Tensor]:
    """Gives the model its type and layout. For fp16 the optimizer gets fp32 masters, which are returned by weight."""
    if numbers.channels_last:
        weights_to_channels_last(model)
    masters = _swap_in_masters(optimizer) if optimizer and numbers.weights == torch.float16 else {}
    weights_to(model, numbers.weights)
    if numbers.checkpointing and not checkpoint_blocks(model, numbers.checkpointing):
        raise ValueError("This model has no repeated blocks to checkpoint, as the measured one had.")
    if numbers.fused:
        _fuse(optimizer)
    if optimizer and optimizer.state:
        optimizer.load_state_dict(optimizer.state_dict())  # which casts the state to its weight's type
    return masters


def _swap_in_masters(optimizer: torch.optim.Optimizer) -> dict[Tensor, Tensor]:
    """Gives the optimizer an fp32 master in place of each weight, and returns the masters by weight."""
    masters = {}
    for group in optimizer.param_groups:
        for index, weight in enumerate(group["params"]):
            master = master_of(weight)
            masters[weight] = master
            group["params"][index] = master
            if weight in optimizer.state:
                optimizer.state[master] = optimizer.state.pop(weight)
    return masters


def _fuse(optimizer: torch.optim.Optimizer | None) -> None:
    """Switches an existing optimizer to its fused kernel."""
    if optimizer is None:
        raise ValueError("This setting needs a fused optimizer, so give wrap the one that your step uses.")
    if "fused" not in optimizer.defaults:
        raise ValueError(f"This setting needs a fused optimizer, and {type(optimizer).__name__} cannot be one.")
    for group in (optimizer.defaults, *optimizer.param_groups):
        group.update(fused=True, foreach=None)
    optimizer._step_supports_amp_scaling = True  # type: ignore[attr-defined]  # as its constructor would have set
