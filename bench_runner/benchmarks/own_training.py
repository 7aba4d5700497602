"""The `train` benchmark with the user's own step."""

import gc
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from bench_runner.backends.workload import Workload
from bench_runner.benchmarks.benchmark import Benchmark, BringsOwnStep, Setup
from bench_runner.benchmarks.entry_points import Unchanged, called_from_outside, redirect
from bench_runner.benchmarks.input_guard import InputGuard
from bench_runner.benchmarks.spec import TrainSpec
from bench_runner.benchmarks.step_settings import apply_step_settings
from bench_runner.benchmarks.step_watch import StepWatch
from bench_runner.benchmarks.train import Train
from bench_runner.core.columns import Figures
from bench_runner.devices import ranks
from bench_runner.models.model import Model, describe_weights
from bench_runner.models.precision import prove_precision, with_autocast
from bench_runner.models.state import state_kept
from bench_runner.models.training.lightning_step import LightningStep, is_lightning
from bench_runner.models.training.updater import make_optimizer, widened
from bench_runner.models.training.user_step import user_training_step
from bench_runner.portable.arguments import Arguments
from bench_runner.portable.compiling import begin_step
from bench_runner.portable.fp16 import MOST_SKIPPED_STEPS, make_scaler
from bench_runner.portable.outputs import map_tensors, named_values
from bench_runner.status import Unsupported
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs, on_host


def build(setup: Setup) -> Benchmark:
    """Returns the benchmark for our step or for the user's. Only the built model says whether it brings one."""
    try:
        return Train(setup)
    except BringsOwnStep as refusal:
        model = refusal.model
    return OwnTraining(replace(setup, model=model))


class OwnTraining(Benchmark):
    """Timed: one call of the user's step on a batch that is already on the device, and the wait for the device.

    Its calls of the model, its backward passes and its optimizers' updates are stages. All else is `other`.
    """

    options: TrainSpec
    can_queue = True
    runs_own_step = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model = model = self.load_model()
        self._refuse_what_needs_our_step()
        module = model.bare_module
        # The step finds its target in its batch, so another would only count in the peak.
        self.workload = Workload([replace(call, target=None) for call in self.make_workload(model).calls])
        self.inputs = self.workload.example.tensors
        self._form = self.workload.example.form
        self._scaler = make_scaler(self.device_type, self.options.fixed_loss_scale, self.precision.autocast == "fp16")
        self._scale = self._scaler.get_scale()  # that of the next step
        self._skipped = 0
        self._is_settled = not self._scaler.is_enabled()
        self._has_our_optimizer = False
        self._step = self._set_up(module, str(model.step))
        apply_step_settings(self, model, self.options)
        if self.options.fused and not self._has_our_optimizer:
            raise Unsupported("The step brings its own optimizers, so suite.train.fused cannot apply. Fuse them there.")
        self._watch = StepWatch(self.device)
        self._run = with_autocast(self._step_on, self.precision, self.device_type)
        self._apply_mode(module)
        self.guard = InputGuard(self.inputs)
        self._steps = 0
        self._first_bad_step = 0
        self.facts |= describe_weights(model.module) | {"own_step": self.config.pins.get("model.step", model.step)}

    def _refuse_what_needs_our_step(self) -> None:
        if ranks.count() > 1:
            raise Unsupported("Your own step runs on one rank. Drop world_size.")
        if self.precision.weights == "fp16":
            raise Unsupported("fp16 weights need fp32 copies, which your own step does not keep. Use amp_fp16.")
        if self._setup.is_for_export:
            raise Unsupported("An export wraps a step of its own. Apply the setting to yours, as the advice shows.")

    def passes_target_to(self, model: Model) -> bool:
        """Whether a synthetic batch ends in a target."""
        return not model.sampler and bool(model.labels or self.config.model.task_name != "generic")

    def _set_up(self, module: nn.Module, name: str) -> Callable[[Any], Any]:
        """Converts the module, and returns the user's step as a function of a batch."""
        lightning = None
        if name == "training_step" and is_lightning(module, name):
            lightning = LightningStep(module, self.device.torch_device, self._scaler)
            module.to(self.device.torch_device).train()
        self.convert(self.model.module)
        if lightning:
            lightning.start()
            return lightning
        return user_training_step(name, module, partial(self._optimizer_for, module), self._scaler)

    def _optimizer_for(self, module: nn.Module) -> Optimizer:
        if self.options.optimizer == "none":
            raise Unsupported("The step takes an optimizer, and suite.train.optimizer is none.")
        self._has_our_optimizer = True
        return make_optimizer([weight for weight in module.parameters() if weight.requires_grad], self.options)

    def _step_on(self, *tensors: Tensor) -> Any:
        """Calls the user's step with the tensors as one batch, in the form that their loader would give it."""
        begin_step()
        if self._form:
            args, _ = self._form.filled(tensors)
            return self._step(args[0])
        names = [spec.name for spec in self.model.inputs]
        if all(names):
            target_name = (self.model.labels and self.model.labels.name) or "target"
            return self._step(dict(zip([*names, target_name], tensors, strict=False)))
        return self._step(tensors[0] if len(tensors) == 1 else tensors)

    def _apply_mode(self, module: nn.Module) -> None:
        """Builds a program for each module that the step calls, which one eager step shows."""

        def one_step() -> None:
            self._run(*(x.clone() for x in self.inputs))

        is_eager = self.config.optimize.is_eager
        if not self.verifying:
            prove_precision(module, one_step, self.precision, may_cut=False)  # Half a step may leave weights frozen.
        undo = self._undoing()
        calls = called_from_outside(module, one_step)
        if self.verifying or not is_eager:
            calls = {part: map_tensors(lambda x: x.detach().clone(), arguments) for part, arguments in calls.items()}
        undo()
        if self.verifying:  # What the check can see is what shows in these modules' outputs.
            self._example_calls += [(partial(part, *args, **kwargs), ()) for part, (args, kwargs) in calls.items()]
        if self.mode.changes_module:
            self.build_program(module, Workload.of_tensors((), is_whole_step=False))
        elif not is_eager:
            self._redirect_to_programs(calls)
        self._watch.time_forward_of(calls)

    def _redirect_to_programs(self, calls: dict[nn.Module, Arguments]) -> None:
        taken = {part: args for part, (args, kwargs) in calls.items() if self.mode.takes_call(part, args, kwargs)}
        if not taken:
            raise Unsupported(f"The step calls no module of the model in a way that {self.mode.spec.mode} can take.")
        for part, args in taken.items():
            with state_kept(part):
                program = self.build_program(Unchanged(part), Workload.of_tensors(args, is_whole_step=False))
            redirect(part, program.forward)

    def _undoing(self) -> Callable[[], None]:
        """Returns a function that takes the next step back, so that each verified call has the reference's weights."""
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
        """Returns the last step's unscaled losses. Raises if that step trained nothing."""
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
        losses = [loss.float().reshape(()) for loss in self._watch.losses]
        if not losses:
            return [value.detach().float().reshape(()) for _, value in named_values(returned) if value.numel() == 1]
        if self._scaler.is_enabled():
            return [loss / self._scale for loss in losses]
        return losses

    def _was_skipped(self) -> bool:
        """Reads the new loss scale, and returns whether it fell, as it does after an overflow."""
        before = self._scale
        self._scale = self._scaler.get_scale()
        return self._scale < before

    def after_step(self) -> dict[str, float]:
        self._steps += 1
        if not self._first_bad_step and not all(math.isfinite(loss) for loss in self._losses(self._returned)):
            self._first_bad_step = self._steps
        if self._was_skipped():
            self._skipped += 1
        else:
            self._is_settled = True
        stages = self._watch.seconds()
        return stages | {"other": max(0.0, self.device.between(*self._marks) - sum(stages.values()))}

    def is_settled(self) -> bool:
        return self._is_settled

    def after_first_step(self) -> None:
        super().after_first_step()
        self.facts["optimizers"] = [type(optimizer).__name__ for optimizer in self._watch.optimizers.values()]

    def counters(self) -> dict[str, int]:
        counters = super().counters()
        if self._scaler.is_enabled():
            counters["skipped_steps"] = self._skipped
        return counters

    def figures(self) -> Figures:
        return super().figures() | {"loss_scale": self._scale if self._scaler.is_enabled() else None}

    def record_call(self, call: int, record: RecordedOutputs, reseed: Callable[[], None]) -> None:
        module = self.model.module
        names: dict[Tensor, str] = {weight: name for name, weight in module.named_parameters()}
        stepped: dict[str, Tensor] = {}
        computed: dict[str, Tensor] = {}

        def note(into: dict[str, Tensor], weights: Iterable[Tensor]) -> None:
            for weight in weights:
                if weight.grad is not None:
                    name = names.setdefault(weight, f"outside the model.{len(names)}")
                    into[name] = widened(on_host(weight.grad))

        self._watch.after_backward = lambda: note(computed, module.parameters())
        self._watch.after_update = lambda optimizer: note(stepped, _weights_of(optimizer))
        for _ in range(MOST_SKIPPED_STEPS):
            undo = self._undoing()
            rewind_schedules = self._rewinding()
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

    def problem(self) -> str | None:
        if self._first_bad_step:
            return f"The loss is NaN or infinite from step {self._first_bad_step}."
        return None


def _weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
