"""The `train` benchmark with the user's own step."""

import gc
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from bench_runner.benchmarks.benchmark import Benchmark, BringsOwnStep, Setup
from bench_runner.benchmarks.entry_points import Unchanged, called_from_outside, redirect
from bench_runner.benchmarks.input_guard import InputGuard
from bench_runner.benchmarks.spec import TrainSpec
from bench_runner.benchmarks.step_settings import apply_step_settings
from bench_runner.benchmarks.step_watch import StepWatch
from bench_runner.benchmarks.train import Train
from bench_runner.core.columns import Figures
from bench_runner.devices import ranks
from bench_runner.models.lightning_step import LightningStep, is_lightning
from bench_runner.models.model import Model, describe_weights
from bench_runner.models.own_step import users_step
from bench_runner.models.precision import prove_precision, with_autocast
from bench_runner.models.state import state_kept
from bench_runner.models.updater import make_optimizer
from bench_runner.portable.compiling import begin_step
from bench_runner.portable.outputs import map_tensors, named_values
from bench_runner.status import Unsupported
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs, on_host

_MOST_SKIPPED = 40  # steps, while fp16's loss scale comes down


def build(setup: Setup) -> Benchmark:
    """Only the built model says whether it brings a step."""
    try:
        return Train(setup)
    except BringsOwnStep as found:
        model = found.model
    return OwnTraining(replace(setup, model=model))


class OwnTraining(Benchmark):
    """Timed: one call of the user's step on a batch that is already on the device, and the wait for the device.

    Its calls of the model, its backward passes and its optimizers' updates are stages. All else is `other`.
    """

    options: TrainSpec
    can_queue = runs_own_step = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model = model = self.load_model()
        self._refuse_what_needs_our_step()
        module, self._type = model.bare_module, self.device.torch_device.type
        self.inputs, _ = self.make_batch(model)
        scale = 2.0**16 if self.options.loss_scale == "dynamic" else float(self.options.loss_scale)
        self._scaler = torch.amp.GradScaler(self._type, scale, enabled=self.precision.autocast == "fp16")
        self._scale, self._skipped, self._is_settled = scale, 0, not self._scaler.is_enabled()
        self._has_our_optimizer = False
        self._step = self._set_up(module, str(model.step))
        apply_step_settings(self, model, self.options)
        if self.options.fused and not self._has_our_optimizer:
            raise Unsupported("The step brings its own optimizers, so suite.train.fused cannot apply. Fuse them there.")
        self._watch = StepWatch(self.device)
        self._run = with_autocast(self._on, self.precision, self._type)
        self._apply_mode(module)
        self.guard = InputGuard(self.inputs)
        self._steps, self._first_bad_step = 0, 0
        self.facts |= describe_weights(model.module) | {"own_step": self.config.pins.get("model.step", model.step)}

    def _refuse_what_needs_our_step(self) -> None:
        if ranks.count() > 1:
            raise Unsupported("Your own step runs on one rank. Drop world_size.")
        if self.precision.weights == "fp16":
            raise Unsupported("fp16 weights need fp32 copies, which your own step does not keep. Use amp_fp16.")
        if self._setup.on_program:
            raise Unsupported("An export wraps a step of its own. Apply the setting to yours, as the advice shows.")

    def passes_target_to(self, model: Model) -> bool:
        """As the last part of a batch of made-up inputs."""
        return not model.draws and bool(model.labels or self.config.model.task_name != "generic")

    def _set_up(self, module: nn.Module, named: str) -> Callable[[Any], Any]:
        lightning = None
        if named == "training_step" and is_lightning(module, named):
            lightning = LightningStep(module, self.device.torch_device, self._scaler)
            module.to(self.device.torch_device).train()
        self.convert(self.model.module)
        if lightning:
            lightning.start()
            return lightning
        return users_step(named, module, partial(self._optimizer_for, module), self._scaler)

    def _optimizer_for(self, module: nn.Module) -> Optimizer:
        if self.options.optimizer == "none":
            raise Unsupported("The step takes an optimizer, and suite.train.optimizer is none.")
        self._has_our_optimizer = True
        return make_optimizer([weight for weight in module.parameters() if weight.requires_grad], self.options)

    def _on(self, *tensors: Tensor) -> Any:
        begin_step()
        if self.model.draws:
            return self._step(self.model.draws.form.filled(tensors)[0][0])
        names = [*(spec.name for spec in self.model.inputs), (self.model.labels and self.model.labels.name) or "target"]
        if all(names[:-1]):
            return self._step(dict(zip(names, tensors, strict=False)))
        return self._step(tensors[0] if len(tensors) == 1 else tensors)

    def _apply_mode(self, module: nn.Module) -> None:
        """To the modules that the step calls, which one eager step shows."""

        def one_step() -> None:
            self._run(*(x.clone() for x in self.inputs))

        mode, is_eager = self.mode, self.config.optimize.is_eager
        if not self.verifying:
            prove_precision(module, one_step, self.precision, may_cut=False)  # Half a step may leave weights frozen.
        undo = self._undoing()
        called = called_from_outside(module, one_step)
        if self.verifying or not is_eager:
            called = {one: map_tensors(lambda x: x.detach().clone(), own) for one, own in called.items()}
        undo()
        if self.verifying:  # What the check can see is what shows in these modules' outputs.
            self._programs += [(partial(one, *given, **named), ()) for one, (given, named) in called.items()]
        mode.context, mode.is_whole_step, start = self._context, False, self.device.clock()
        if mode.changes_module:
            mode.wrap(module, ())
        elif not is_eager:
            takes = {one: own for one, own in called.items() if mode.takes_call(one, *own)}
            if not takes:
                raise Unsupported(f"The step calls no module of the model in a way that {mode.spec.mode} can take.")
            for one, (given, _) in takes.items():
                with state_kept(one):
                    program = mode.wrap(Unchanged(one), tuple(given))
                redirect(one, program)
        self.wrap_s += self.device.clock() - start
        self._watch.time_forward_of(called)

    def _undoing(self) -> Callable[[], None]:
        """When verifying, each call starts from the reference's weights."""
        if not self.verifying:
            return lambda: None
        module = self.model.module
        buffers = {x: x.detach().clone() for x in module.buffers()}
        weights: dict[Tensor, Tensor] = {weight: weight.detach().clone() for weight in module.parameters()}

        def keep(optimizer: Optimizer) -> None:
            for weight in _weights_of(optimizer):
                weights.setdefault(weight, weight.detach().clone())

        def undo() -> None:
            for tensor, value in (weights | buffers).items():
                if tensor.shape == value.shape and not torch.equal(tensor, value):
                    tensor.data.copy_(value)

        self._watch.before_update = keep
        return undo

    def step(self) -> None:
        self._watch.begin()
        start = self.device.mark()
        returned = self._run(*self.inputs)
        self._marks = start, self.device.mark()
        self._returned = None if self._watch.losses else returned

    def _losses(self, returned: Any) -> list[Tensor]:
        if not self._watch.has_computed_gradients:
            raise ValueError(
                f"{self.model.step} ran no backward pass, so it trains nothing. It must do a whole step. "
                "For a loss alone, use model.loss."
            )
        if self._watch.updates and not self._watch.has_applied_gradients:
            raise ValueError(
                f"{self.model.step} steps an optimizer whose weights have no gradients, so it trains nothing. "
                "Call zero_grad after the update, and give the optimizer the model's own weights."
            )
        unscaled = [loss.float().reshape(()) / self._scale for loss in self._watch.losses]
        own = unscaled if self._scaler.is_enabled() else [loss.float().reshape(()) for loss in self._watch.losses]
        return own or [value.detach().float().reshape(()) for _, value in named_values(returned) if value.numel() == 1]

    def _was_skipped(self) -> bool:
        before, self._scale = self._scale, self._scaler.get_scale() if self._scaler.is_enabled() else self._scale
        return self._scale < before

    def after_step(self) -> dict[str, float]:
        self._steps += 1
        if not self._first_bad_step and not all(math.isfinite(loss) for loss in self._losses(self._returned)):
            self._first_bad_step = self._steps
        self._skipped += (is_skipped := self._was_skipped())
        self._is_settled |= not is_skipped
        stages = self._watch.seconds()
        return stages | {"other": max(0.0, self.device.between(*self._marks) - sum(stages.values()))}

    def is_settled(self) -> bool:
        return self._is_settled

    def after_first_step(self) -> None:
        super().after_first_step()
        self.facts["optimizers"] = [type(one).__name__ for one in self._watch.optimizers.values()]

    def counters(self) -> dict[str, int]:
        return super().counters() | ({"skipped_steps": self._skipped} if self._scaler.is_enabled() else {})

    def figures(self) -> Figures:
        return super().figures() | {"loss_scale": self._scale if self._scaler.is_enabled() else None}

    def record_call(self, call: int, record: RecordedOutputs, reseed: Callable[[], None]) -> None:
        module = self.model.module
        names = {weight: name for name, weight in module.named_parameters()}
        stepped: dict[str, Tensor] = {}
        computed: dict[str, Tensor] = {}

        def note(into: dict[str, Tensor], weights: Any) -> None:
            for weight in weights:
                if weight.grad is not None:
                    gradient = on_host(weight.grad)
                    name = names.setdefault(weight, f"outside the model.{len(names)}")
                    into[name] = gradient if gradient.is_complex() else gradient.float()

        self._watch.after_backward = lambda: note(computed, module.parameters())
        self._watch.after_update = lambda optimizer: note(stepped, _weights_of(optimizer))
        for _ in range(_MOST_SKIPPED):
            undo, rewind_schedules = self._undoing(), self._rewinding()
            before = {name: on_host(weight) for weight, name in names.items()}
            reseed()
            self._watch.begin()
            losses = [on_host(loss) for loss in self._losses(self._run(*self.inputs_of_call(call)))]
            averaged = {name: weight for name, weight in module.named_parameters() if name not in stepped | computed}
            record.buffers = {name: on_host(x) for name, x in (dict(module.named_buffers()) | averaged).items()}
            trained = {name: on_host(x) for name, x in module.named_parameters() if name not in averaged}
            undo()
            if not self._was_skipped():
                break
            rewind_schedules()
        record.losses.append(torch.stack(losses))
        record.add_gradients(stepped or computed)
        for name, weight in trained.items():
            if weight.is_floating_point():
                record.updates[name] = record.updates.get(name, 0) + weight.float() - before[name].float()
            if weight.dtype == torch.bfloat16:
                record.bf16_weights[name] = before[name].float()

    def _rewinding(self) -> Callable[[], None]:
        """A step that fp16's scaler skips is taken again, and must meet the same learning rate."""
        if not self._scaler.is_enabled():
            return lambda: None
        schedulers = [one for one in gc.get_objects() if issubclass(type(one), torch.optim.lr_scheduler.LRScheduler)]
        groups = [group for one in schedulers for group in one.optimizer.param_groups]
        saved = [(state, dict(state)) for state in (*(one.__dict__ for one in schedulers), *groups)]

        def rewind() -> None:
            for state, before in saved:
                state.update(before)

        return rewind

    def problem(self) -> str | None:
        return f"The loss is NaN or infinite from step {self._first_bad_step}." if self._first_bad_step else None


def _weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
