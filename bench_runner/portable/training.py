"""A user's own training step, in an exported setting."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from bench_runner.portable.accumulation import pieces_of
from bench_runner.portable.calling import Settings, as_measured
from bench_runner.portable.checkpointing import checkpoint_blocks
from bench_runner.portable.compiling import begin_step
from bench_runner.portable.layout import weights_to_channels_last
from bench_runner.portable.precision import Forward, in_autocast, taking, weights_to
from bench_runner.status import OTHER_STATISTICS


@dataclass(frozen=True)
class Numbers:
    device_type: str
    weights: torch.dtype = torch.float32
    autocast: torch.dtype | None = None
    channels_last: bool = False
    loss_scale: float | None = None  # for fp16. None is dynamic.
    accumulate: int = 1  # the pieces of a batch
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
        settings: Settings,
        build: Callable[[nn.Module, tuple[Any, ...]], Forward],
    ) -> None:
        self._model, self._optimizer, self._loss_of = model, optimizer, loss_of
        self._numbers, self._settings, self._build = numbers, settings, build
        self._norms = [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]
        _check_pieces(self._norms, numbers)
        self._masters = _convert(model, optimizer, numbers)
        is_fp16 = torch.float16 in (numbers.weights, numbers.autocast)
        self.scaler = torch.amp.GradScaler(numbers.device_type, numbers.loss_scale or 2.0**16, enabled=is_fp16)
        self._eager = in_autocast(model, numbers.device_type, numbers.autocast) if numbers.autocast else model
        self._program: tuple[object, Forward] | None = None

    def __call__(self, *batch: Any, **named: Any) -> Tensor:
        numbers = self._numbers
        _check_pieces(self._norms, numbers)
        with as_measured(self._settings, numbers.device_type, with_gradients=True):
            begin_step()
            forward, losses = taking(self._forward, numbers.weights, numbers.channels_last), []
            for share, (given, by_name) in pieces_of((batch, named), numbers.accumulate):
                loss = self._loss_of(forward, *given, **by_name)
                loss = loss if share == 1 else share * loss
                self.scaler.scale(loss).backward()
                losses.append(loss.detach().clone())  # The next replay of a CUDA graph overwrites its output.
            for weight, master in self._masters.items():
                master.grad, weight.grad = None if weight.grad is None else weight.grad.float(), None
            self.scaler.step(self._optimizer)
            if self.scaler.is_enabled():
                self.scaler.update(numbers.loss_scale)
            self._optimizer.zero_grad()
            if self._masters:
                with torch.no_grad():
                    torch._foreach_copy_(list(self._masters), list(self._masters.values()))
        return sum(losses[1:], losses[0])

    def _forward(self, *inputs: Any, **named: Any) -> Any:
        """The first call's shapes get the mode. Others, such as a short last batch, run eagerly."""
        form = (self._model.training, *named, *(x.shape for x in tree_leaves((inputs, named)) if isinstance(x, Tensor)))
        self._program = self._program or (form, self._build(self._model, inputs))
        if form == self._program[0]:
            return self._program[1](*inputs, **named)
        with torch.compiler.set_stance("force_eager"):
            return self._eager(*inputs, **named)


def _check_pieces(norms: Sequence[_BatchNorm], numbers: Numbers) -> None:
    if numbers.accumulate > 1 and any(layer.training or layer.running_mean is None for layer in norms):
        raise ValueError(f"This export accumulates over {numbers.accumulate} pieces of a batch. {OTHER_STATISTICS}")


def _convert(model: nn.Module, optimizer: torch.optim.Optimizer, numbers: Numbers) -> dict[Tensor, Tensor]:
    """Gives the model its type and layout. For fp16 the optimizer gets fp32 masters, which are returned by weight."""
    if numbers.channels_last:
        weights_to_channels_last(model)
    masters = {}
    for group in optimizer.param_groups if numbers.weights == torch.float16 else ():
        for place, weight in enumerate(group["params"]):
            master = masters[weight] = group["params"][place] = weight.detach().to(torch.float32, copy=True)
            if weight in optimizer.state:
                optimizer.state[master] = optimizer.state.pop(weight)
    weights_to(model, numbers.weights)
    if numbers.checkpointing and not checkpoint_blocks(model, numbers.checkpointing):
        raise ValueError("This model has no repeated blocks to checkpoint, as the measured one had.")
    if numbers.fused:
        _fuse(optimizer)
    if optimizer.state:
        optimizer.load_state_dict(optimizer.state_dict())  # which casts the state to its weight's type
    return masters


def _fuse(optimizer: torch.optim.Optimizer) -> None:
    if "fused" not in optimizer.defaults:
        raise ValueError(f"This setting needs a fused optimizer, and {type(optimizer).__name__} cannot be one.")
    for group in (optimizer.defaults, *optimizer.param_groups):
        group.update(fused=True, foreach=None)
    optimizer._step_supports_amp_scaling = True  # type: ignore[attr-defined]  # as its constructor would have set
