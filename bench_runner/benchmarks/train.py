"""The `train` benchmark."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bench_runner.backends.workload import Workload
from bench_runner.benchmarks.benchmark import Benchmark, Setup
from bench_runner.benchmarks.input_guard import InputGuard
from bench_runner.benchmarks.spec import TrainSpec
from bench_runner.benchmarks.step_settings import MicroBatch, apply_step_settings, joined, micro_batch_of
from bench_runner.config.baseline import reference_of
from bench_runner.core.columns import Figures
from bench_runner.devices import ranks
from bench_runner.models.state import save_state
from bench_runner.models.training.lightning_step import is_lightning
from bench_runner.models.training.objective import Objective, batch_positions
from bench_runner.models.training.updater import Updater
from bench_runner.models.update_error import compare_updates
from bench_runner.portable.accumulation import micro_batches
from bench_runner.protocol import Samples
from bench_runner.status import Unsupported
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs, on_host

Marks = list[tuple[str, Any]]  # each with the stage that ends there


class Train(Benchmark):
    """Timed: one training step on a batch that is already on the device, and the wait for the device.

    - forward: the model and the loss
    - backward: scaling the loss, and the backward pass
    - optimizer: unscaling, the update, fp16's master copies, and freeing the gradients

    Stages are marked on the device's own timeline, so timing them adds no wait between them.
    """

    options: TrainSpec
    can_queue = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        options = self.options
        self.model = model = self.load_model()
        self.objective = Objective(model, self.config.model.loss, self.generator)
        self.workload = self.make_workload(model)
        self.inputs = self.workload.example.tensors
        self.objective.target = self.workload.example.target
        if is_lightning(model.bare_module, "training_step"):
            self.warn("This is the task's loss and suite.train's optimizer. For its own, add model.step=training_step.")
        self._weights = {name: p for name, p in model.module.named_parameters() if p.requires_grad}
        weights = list(self._weights.values())
        if not weights:
            raise Unsupported("The model has no trainable parameters.")
        if self.verifying:  # The weights must stay those of the reference.
            options = options.model_copy(update={"optimizer": "none"})
        self.updater = Updater(weights, options, self.config.precision, self.device_type)
        self.convert(model.module)
        self.adapt(model.module)
        apply_step_settings(self, model, self.options)
        self._no_exchange: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.forward = self.optimize(self._on_all_ranks(model.module), self._calls_of_model()).forward
        self.guard = InputGuard(self.inputs)
        self.updater.start()
        self._steps = 0
        self._first_bad_step: int | None = None

    def adapt(self, module: nn.Module) -> None:
        """Changes the module before its program is built. A subclass may."""

    def _on_all_ranks(self, module: nn.Module) -> nn.Module:
        if ranks.count() == 1:
            return module
        device = self.device.torch_device
        ids = None if device.index is None else [device.index]
        shared = DistributedDataParallel(module, ids, find_unused_parameters=self.options.find_unused_parameters)
        self._no_exchange = shared.no_sync
        return shared

    def _calls_of_model(self) -> Workload:
        """Returns the workload as the model gets it, which with accumulation is one call for each micro-batch."""
        count = self.options.accumulate or 1
        _, first = next(micro_batches(self.inputs, count))
        return Workload([replace(self.workload.example, tensors=first, target=None, count=count)])

    def sample(self, count: int) -> Samples:
        ranks.barrier()
        return super().sample(count)

    def step(self) -> None:
        self._marks = marks = [("", self.device.mark())]
        self._loss = self.train_on(self.inputs, marks)

    def train_on(self, inputs: tuple[Tensor, ...], marks: Marks) -> Tensor:
        """Makes one update, marks the end of each stage, and returns the loss."""
        mark = self.device.mark
        total = None
        for loss in self._losses_of(self.forward, inputs):
            whole = self.with_penalty(loss) if total is None else loss
            marks.append(("forward", mark()))
            self.updater.backward(whole)
            marks.append(("backward", mark()))
            total = loss.detach() if total is None else total + loss.detach()
        self.updater.update()
        marks.append(("optimizer", mark()))
        assert total is not None
        return total

    def with_penalty(self, loss: Tensor) -> Tensor:
        """Returns the loss with what a subclass adds to it, once in each step."""
        return loss

    def _losses_of(self, forward: Callable[..., Any], inputs: tuple[Tensor, ...]) -> Iterator[Tensor]:
        """Yields each micro-batch's loss, weighed by its share. Ranks exchange gradients only after the last."""
        if not self.options.accumulate:
            yield self.objective(forward, inputs)
            return
        parts = list(micro_batches((inputs, batch_positions(len(inputs[0]))), self.options.accumulate))
        for number, (share, (tensors, items)) in enumerate(parts, 1):
            with self._no_exchange() if number < len(parts) else nullcontext():
                yield share * self.objective(forward, tensors, items)

    def seconds_by_stage(self, marks: Marks) -> dict[str, float]:
        seconds: dict[str, float] = {}
        for (_, start), (stage, end) in pairwise(marks):
            seconds[stage] = seconds.get(stage, 0.0) + self.device.between(start, end)
        return seconds

    def given_tensors(self) -> Iterable[object]:
        return (*self.inputs, self.objective.target)

    def note_loss(self, loss: float) -> None:
        self._steps += 1
        if self._first_bad_step is None and not math.isfinite(loss):
            self._first_bad_step = self._steps

    def after_step(self) -> dict[str, float]:
        self.note_loss(self._loss.item())
        stages = self.seconds_by_stage(self._marks)
        if self.updater.optimizer is None:
            del stages["optimizer"]
        return stages

    def is_settled(self) -> bool:
        return not self.updater.is_searching_for_scale

    def counters(self) -> dict[str, int]:
        counters = super().counters()
        skipped = self.updater.skipped_steps
        if skipped is not None:
            counters["skipped_steps"] = skipped
        return counters

    def figures(self) -> Figures:
        return super().figures() | {"loss_scale": self.updater.loss_scale}

    def after_first_step(self) -> None:
        super().after_first_step()
        for warning in self.objective.warnings:
            self.warn(warning)
        pairs = zip(self._weights, self.updater.had_gradient or (), strict=False)
        idle = [name for name, had_gradient in pairs if not had_gradient]
        self.facts["parameters_without_gradient"] = count = sum(self._weights[name].numel() for name in idle)
        if idle:
            total = sum(weight.numel() for weight in self._weights.values())
            self.warn(
                f"{count:,} of {total:,} trainable parameters get no gradient, such as {idle[0]}, "
                "so the step leaves out their backward pass and update. Check model.output and model.loss."
            )

    def record_call(self, call: int, record: RecordedOutputs, reseed: Callable[[], None]) -> None:
        module = self.model.module
        restore = save_state(module)
        outputs: list[MicroBatch] = []

        def forward(*inputs: Tensor) -> Any:
            returned = self.forward(*inputs)
            outputs.append(micro_batch_of(inputs, returned))
            return returned

        def losses() -> Iterator[Tensor]:
            reseed()
            outputs.clear()
            return self._losses_of(forward, self.inputs_of_call(call))

        loss, gradients = self.updater.gradients_of(losses, restore)
        if call == 1:
            reference = reference_of(self.config).suite[self.name]
            assert isinstance(reference, TrainSpec)
            compared = compare_updates(list(self._weights.values()), gradients, self.options, reference)
            record.update_error, record.update_rounding = compared
        record.add_output(joined(outputs), None)
        record.is_accumulated = len(outputs) > 1
        record.losses.append(loss)
        record.add_gradients({name: g for name, g in zip(self._weights, gradients, strict=True) if g is not None})
        record.buffers = {name: on_host(buffer) for name, buffer in module.named_buffers()}

    def problem(self) -> str | None:
        if self._first_bad_step == 1:
            return "The loss is NaN or infinite from the first step."
        if self._first_bad_step:
            return f"The loss turned NaN or infinite at step {self._first_bad_step}. Try a lower suite.{self.name}.lr."
        return None
