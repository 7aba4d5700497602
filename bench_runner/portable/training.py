"""A user's own training step, in an exported setting."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from bench_runner.portable.accumulation import micro_batches
from bench_runner.portable.call_context import CallContext
from bench_runner.portable.checkpointing import checkpoint_blocks
from bench_runner.portable.compiling import begin_step
from bench_runner.portable.fp16 import make_scaler, master_of, scaled_update
from bench_runner.portable.layout import weights_to_channels_last
from bench_runner.portable.precision import Forward, in_autocast, taking, weights_to
from bench_runner.status import OTHER_STATISTICS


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
        build: Callable[[nn.Module, tuple[Any, ...]], Forward],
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
        shapes = (x.shape for x in tree_leaves((inputs, named)) if isinstance(x, Tensor))
        call = (self._model.training, *named, *shapes)
        if self._program is None:
            self._program = self._build(self._model, inputs)
            self._first_call = call
        if call == self._first_call:
            return self._program(*inputs, **named)
        with torch.compiler.set_stance("force_eager"):
            return self._eager(*inputs, **named)


def _check_accumulation(norms: Sequence[_BatchNorm], numbers: Numbers) -> None:
    if numbers.accumulate > 1 and any(layer.training or layer.running_mean is None for layer in norms):
        raise ValueError(f"This export accumulates over {numbers.accumulate} pieces of a batch. {OTHER_STATISTICS}")


def _convert(model: nn.Module, optimizer: torch.optim.Optimizer, numbers: Numbers) -> dict[Tensor, Tensor]:
    """Gives the model its type and layout. For fp16 the optimizer gets fp32 masters, which are returned by weight."""
    if numbers.channels_last:
        weights_to_channels_last(model)
    masters = _swap_in_masters(optimizer) if numbers.weights == torch.float16 else {}
    weights_to(model, numbers.weights)
    if numbers.checkpointing and not checkpoint_blocks(model, numbers.checkpointing):
        raise ValueError("This model has no repeated blocks to checkpoint, as the measured one had.")
    if numbers.fused:
        _fuse(optimizer)
    if optimizer.state:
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


def _fuse(optimizer: torch.optim.Optimizer) -> None:
    """Switches an existing optimizer to its fused kernel."""
    if "fused" not in optimizer.defaults:
        raise ValueError(f"This setting needs a fused optimizer, and {type(optimizer).__name__} cannot be one.")
    for group in (optimizer.defaults, *optimizer.param_groups):
        group.update(fused=True, foreach=None)
    optimizer._step_supports_amp_scaling = True  # type: ignore[attr-defined]  # as its constructor would have set
