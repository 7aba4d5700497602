"""Sees the stages, the losses and the gradients of a step that is not ours."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from bench_runner.benchmarks.training_step import Marks
from bench_runner.devices.device import Device
from bench_runner.models.training.updater import widened
from bench_runner.portable import switches
from bench_runner.portable.fp16 import MOST_SKIPPED_STEPS
from bench_runner.portable.optimizers import weights_of
from bench_runner.portable.outputs import named_values
from bench_runner.portable.whole_step import WholeStep
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs, on_host


class StepWatch(WholeStep):
    """Calls the user's step, and notes what it does. It never waits for the device, except to record."""

    def __init__(
        self,
        step: Callable[[Any], Any],
        model: nn.Module,
        device: Device,
        scaler: torch.amp.GradScaler,
        autocast: torch.dtype | None = None,
        accumulate: int = 1,
    ) -> None:
        super().__init__(step, model, device.torch_device.type, autocast, accumulate)
        self._model = model
        self._device = device
        self._scaler = scaler
        self._one = torch.ones((), device=device.torch_device)
        self.scale: Tensor = scaler.scale(self._one)  # that of the next step
        self.skipped_steps = torch.zeros_like(self._one, dtype=torch.int64)
        self.steps = 0
        self.optimizers: dict[int, Optimizer] = {}
        self.exchanging: Callable[[Any], AbstractContextManager[Any]] = (
            nullcontext  # around the backward pass of losses
        )
        self._marks: Marks = []
        self._depth = 0  # the stages under way, of which the outermost counts
        self._losses: list[Tensor] = []
        self._has_computed_gradients = False
        self._has_applied_gradients = False  # whether an optimizer had any to step on
        self._after_backward: Callable[[], None] = lambda: None
        self._before_update: Callable[[Optimizer], None] = lambda _: None
        self._after_update: Callable[[Optimizer], None] = lambda _: None

    def losses_of(self, batch: Any, marks: Marks) -> list[Tensor]:
        """Takes a step, marks the end of each stage, and returns the unscaled loss of each backward pass."""
        self._marks = marks
        self._losses = []
        returned = self(batch)
        marks.append(("other", self._device.mark()))
        self.steps += 1
        losses = self._losses
        if self._scaler.is_enabled():
            losses = [loss.float() / self.scale for loss in losses]
            scale_before = self.scale
            self.scale = self._scaler.scale(self._one)
            self.skipped_steps += self.scale < scale_before  # as it is after an overflow
        if not losses:
            losses = [value.detach() for _, value in named_values(returned) if value.numel() == 1]
        return [loss.to(self._one).reshape(()) for loss in losses]

    def require_training(self, name: str) -> None:
        """Raises if the steps so far have trained nothing."""
        if not self._has_computed_gradients:
            raise ValueError(
                f"{name} ran no backward pass, so it trains nothing. It must do a whole step. "
                "For a loss alone, use model.loss."
            )
        if self.optimizers and not self._has_applied_gradients:
            raise ValueError(
                f"{name} steps an optimizer whose weights have no gradients, so it trains nothing. "
                "Call zero_grad after the update, and give the optimizer the model's own weights."
            )

    # The stages

    def time_forward_of(self, modules: Iterable[nn.Module]) -> None:
        """Counts these modules' calls as the forward stage."""
        for module in modules:
            if module._compiled_call_impl:  # The compiler would trace a hook.
                module._compiled_call_impl = partial(self._timed_call, module._compiled_call_impl)
            else:
                module.register_forward_pre_hook(lambda *_: self._begin_stage())
                module.register_forward_hook(lambda *_: self._end_stage("forward"), always_call=True)

    def _timed_call(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._begin_stage()
        try:
            return call(*args, **kwargs)
        finally:
            self._end_stage("forward")

    def _begin_stage(self) -> None:
        if not self._depth:
            self._marks.append(("other", self._device.mark()))
        self._depth += 1

    def _end_stage(self, stage: str) -> None:
        self._depth -= 1
        if not self._depth:
            self._marks.append((stage, self._device.mark()))

    def _call_step(self, args: Any, kwargs: Any, share: float, is_last: bool) -> Any:
        self._depth = 0  # A micro-batch may have been left in the middle of a stage.
        return super()._call_step(args, kwargs, share, is_last)

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        torch_grad = torch.autograd.grad

        def grad(*args: Any, **kwargs: Any) -> Any:
            self._has_computed_gradients = True
            return torch_grad(*args, **kwargs)

        with super()._hooked(), switches.attribute(torch.autograd, "grad", grad):
            yield

    def _backward(self, tensors: Any, *args: Any, **kwargs: Any) -> None:
        self._has_computed_gradients = True
        self._begin_stage()
        with self.exchanging(tensors) if self._is_last else nullcontext(tensors) as losses:
            super()._backward(losses, *args, **kwargs)
        self._end_stage("backward")
        roots = [tensors] if isinstance(tensors, Tensor) else tensors
        self._losses += [x.detach() for x in roots if x.numel() == 1]
        self._after_backward()

    def _begin_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        super()._begin_update(optimizer, args, kwargs)
        self._begin_stage()
        self._before_update(optimizer)

    def _end_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        super()._end_update(optimizer, args, kwargs)
        self._end_stage("optimizer")
        if self._autocast_states:  # One optimizer may step another.
            return
        self.optimizers[id(optimizer)] = optimizer
        if not self._has_applied_gradients:
            self._has_applied_gradients = any(weight.grad is not None for weight in weights_of(optimizer))
        self._after_update(optimizer)

    # Verification

    def undoing(self) -> Callable[[], None]:
        """Returns a function that takes the next step back, so that each verified call has the reference's weights."""
        buffers = {x: x.detach().clone() for x in self._model.buffers()}
        weights: dict[Tensor, Tensor] = {weight: weight.detach().clone() for weight in self._model.parameters()}

        def keep(optimizer: Optimizer) -> None:
            for weight in weights_of(optimizer):
                weights.setdefault(weight, weight.detach().clone())

        def undo() -> None:
            for tensor, value in (weights | buffers).items():
                if tensor.shape == value.shape and not torch.equal(tensor, value):
                    tensor.data.copy_(value)

        self._before_update = keep
        return undo

    def record(
        self, batch: Callable[[], Any], record: RecordedOutputs, reseed: Callable[[], None], is_accumulated: bool
    ) -> None:
        """Records one step's losses, gradients and updates, and takes it back. `batch` returns a fresh copy."""
        module = self._model
        names: dict[Tensor, str] = {weight: name for name, weight in module.named_parameters()}
        stepped: dict[str, Tensor] = {}
        computed: dict[str, Tensor] = {}

        def note(into: dict[str, Tensor], weights: Iterable[Tensor]) -> None:
            for weight in weights:
                if weight.grad is not None:
                    name = names.setdefault(weight, f"outside the model.{len(names)}")
                    into[name] = widened(on_host(weight.grad))

        self._after_backward = lambda: note(computed, module.parameters())
        self._after_update = lambda optimizer: note(stepped, weights_of(optimizer))
        for _ in range(MOST_SKIPPED_STEPS):
            undo = self.undoing()
            rewind_schedules = self._rewinding()
            before = {name: on_host(weight) for weight, name in names.items()}
            skipped_before = int(self.skipped_steps)
            reseed()
            losses = on_host(torch.stack(self.losses_of(batch(), []) or [torch.zeros(())]))
            averaged = {name: weight for name, weight in module.named_parameters() if name not in stepped | computed}
            record.buffers = {name: on_host(x) for name, x in (dict(module.named_buffers()) | averaged).items()}
            trained = {name: on_host(x) for name, x in module.named_parameters() if name not in averaged}
            undo()
            if self.skipped_steps == skipped_before:
                break
            rewind_schedules()
        if is_accumulated:
            losses = losses.sum(0, keepdim=True)
        record.is_accumulated = is_accumulated
        record.losses.append(losses)
        record.add_gradients(stepped or computed)
        for name, weight in trained.items():
            if weight.is_floating_point():
                record.updates[name] = record.updates.get(name, 0) + weight.float() - before[name].float()
            if weight.dtype == torch.bfloat16:
                record.bf16_weights[name] = before[name].float()

    def _rewinding(self) -> Callable[[], None]:
        """Returns a function that puts the schedulers back as they are now.

        A step that fp16's scaler skips is taken again, and must meet the same learning rate.
        """
        if not self._scaler.is_enabled():
            return lambda: None
        schedulers = [value for value in gc.get_objects() if issubclass(type(value), LRScheduler)]
        groups = [group for scheduler in schedulers for group in scheduler.optimizer.param_groups]
        saved = [(state, dict(state)) for state in (*(scheduler.__dict__ for scheduler in schedulers), *groups)]

        def rewind() -> None:
            for state, before in saved:
                state.update(before)

        return rewind
