"""Our training step: the task's or the user's loss, and the optimizer that the benchmark's options name."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bench_runner.backends.workload import Call, Inputs, Workload
from bench_runner.benchmarks.benchmark import Benchmark
from bench_runner.benchmarks.spec import PipelineSpec, TrainSpec
from bench_runner.benchmarks.step_settings import MicroBatch, apply_step_settings, joined, micro_batch_of
from bench_runner.benchmarks.training_step import Marks
from bench_runner.config.baseline import reference_of
from bench_runner.core.columns import Figures
from bench_runner.devices import ranks
from bench_runner.models.model import Model
from bench_runner.models.state import save_state
from bench_runner.models.training.lightning_step import is_lightning
from bench_runner.models.training.objective import Objective, batch_positions
from bench_runner.models.training.size_penalty import SizePenalty
from bench_runner.models.training.updater import Updater
from bench_runner.models.update_error import compare_updates
from bench_runner.portable.accumulation import micro_batches
from bench_runner.status import Unsupported
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs, on_host


class BuiltInStep:
    """Its batch is the model's arguments, and `objective` holds the target. The stages are:

    - forward: the model, the loss and the size penalty
    - backward: scaling the loss, and the backward pass
    - optimizer: unscaling, the gradient norm, the update, fp16's master copies, and freeing the gradients
    """

    stages: Sequence[str] = ("forward", "backward", "optimizer")

    def __init__(
        self, benchmark: Benchmark, model: Model, options: TrainSpec, example: Call, loop: PipelineSpec | None = None
    ) -> None:
        """`loop` adds what only `pipeline` has: the gradient norm, clipping and the size penalty."""
        config = benchmark.config
        self._benchmark = benchmark
        self._module = module = model.module
        self._options = options
        self._mark = benchmark.device.mark
        self.objective = Objective(model, config.model.loss, benchmark.generator)
        self.objective.target = example.target
        if is_lightning(model.bare_module, "training_step"):
            benchmark.warn(
                f"This is the task's loss and suite.{benchmark.name}'s optimizer. "
                "For its own, add model.step=training_step."
            )
        self._weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        if not self._weights:
            raise Unsupported("The model has no trainable parameters.")
        if benchmark.keeps_weights:
            options = options.model_copy(update={"optimizer": "none"})
        self.updater = Updater(list(self._weights.values()), options, config.precision, benchmark.device_type)
        benchmark.convert(module)
        self._penalty = self._size_penalty(loop)
        apply_step_settings(benchmark, model, options=self._options)
        self._no_exchange: Callable[[], AbstractContextManager[object]] = nullcontext
        self.forward = benchmark.optimize(self._on_all_ranks(module), self._calls_of_model(example)).forward
        self.updater.start()
        if loop:
            self.updater.measures_norm = config.model.task_name == "separation"
            self.updater.clip = loop.clip_grad
        elif self.updater.optimizer is None:
            self.stages = ("forward", "backward")
        if self._penalty:
            assert self.updater.optimizer is not None
            self._penalty.join(self.updater.optimizer)
            self.updater.also_clear(self._penalty.parameters)

    def _size_penalty(self, loop: PipelineSpec | None) -> SizePenalty | None:
        if loop is None or loop.diffq is None:
            return None
        config = self._benchmark.config
        is_plain = config.optimize.is_eager and not config.optimize.channels_last and config.precision.weights == "fp32"
        if loop.checkpointing or not is_plain:
            raise Unsupported(
                "DiffQ swaps the weights in each step, so it needs optimize=default and fp32 weights, "
                "and no checkpointing."
            )
        return SizePenalty(self._module, loop)

    def _on_all_ranks(self, module: nn.Module) -> nn.Module:
        if ranks.count() == 1:
            return module
        device = self._benchmark.device.torch_device
        ids = None if device.index is None else [device.index]
        shared = DistributedDataParallel(module, ids, find_unused_parameters=self._options.find_unused_parameters)
        self._no_exchange = self._benchmark.no_exchange = shared.no_sync
        return shared

    def _calls_of_model(self, example: Call) -> Workload:
        """Returns the workload as the model gets it, which with accumulation is one call for each micro-batch."""
        count = self._options.accumulate or 1
        _, first = next(micro_batches(example.tensors, count))
        return Workload([replace(example, tensors=first, target=None, count=count)])

    def batch_of(self, tensors: Inputs) -> Inputs:
        return tensors

    def train_on(self, batch: Inputs, marks: Marks) -> Tensor:
        mark = self._mark
        total = None
        for loss in self._losses_of(self.forward, batch):
            whole = loss
            if self._penalty and total is None:
                whole = loss + self._penalty()
            marks.append(("forward", mark()))
            self.updater.backward(whole)
            marks.append(("backward", mark()))
            total = loss.detach() if total is None else total + loss.detach()
        self.updater.update()
        marks.append(("optimizer", mark()))
        assert total is not None
        return total

    def _losses_of(self, forward: Callable[..., Any], inputs: Inputs) -> Iterator[Tensor]:
        """Yields each micro-batch's loss, weighed by its share. Ranks exchange gradients only after the last."""
        if not self._options.accumulate:
            yield self.objective(forward, inputs)
            return
        parts = list(micro_batches((inputs, batch_positions(len(inputs[0]))), self._options.accumulate))
        for number, (share, (tensors, items)) in enumerate(parts, 1):
            with self._no_exchange() if number < len(parts) else nullcontext():
                yield share * self.objective(forward, tensors, items)

    def record(self, call: int, batch: Callable[[], Any], record: RecordedOutputs, reseed: Callable[[], None]) -> None:
        restore = save_state(self._module)
        outputs: list[MicroBatch] = []

        def forward(*inputs: Tensor) -> Any:
            returned = self.forward(*inputs)
            outputs.append(micro_batch_of(inputs, returned))
            return returned

        def losses() -> Iterator[Tensor]:
            reseed()
            outputs.clear()
            return self._losses_of(forward, batch())

        loss, gradients = self.updater.gradients_of(losses, restore)
        if call == 1:
            reference = reference_of(self._benchmark.config).suite[self._benchmark.name]
            assert isinstance(reference, TrainSpec)
            compared = compare_updates(list(self._weights.values()), gradients, self._options, reference)
            record.update_error, record.update_rounding = compared
        record.add_output(joined(outputs), None)
        record.is_accumulated = len(outputs) > 1
        record.losses.append(loss)
        record.add_gradients({name: g for name, g in zip(self._weights, gradients, strict=True) if g is not None})
        record.buffers = {name: on_host(buffer) for name, buffer in self._module.named_buffers()}

    def after_first_step(self) -> None:
        benchmark = self._benchmark
        for warning in self.objective.warnings:
            benchmark.warn(warning)
        pairs = zip(self._weights, self.updater.had_gradient or (), strict=False)
        idle = [name for name, had_gradient in pairs if not had_gradient]
        benchmark.facts["parameters_without_gradient"] = count = sum(self._weights[name].numel() for name in idle)
        if idle:
            total = sum(weight.numel() for weight in self._weights.values())
            benchmark.warn(
                f"{count:,} of {total:,} trainable parameters get no gradient, such as {idle[0]}, "
                "so the step leaves out their backward pass and update. Check model.output and model.loss."
            )

    def is_settled(self) -> bool:
        return not self.updater.is_searching_for_scale

    def skipped_steps(self) -> int | None:
        return self.updater.skipped_steps

    def figures(self) -> Figures:
        figures: Figures = {"loss_scale": self.updater.loss_scale}
        norm = self.updater.last_norm
        if norm is not None and math.isfinite(norm):
            figures["gradient_norm"] = norm
        if self._penalty:
            figures["quantized_size_bytes"] = self._penalty.size_bytes()
        return figures

    def problem(self) -> str | None:
        return None
