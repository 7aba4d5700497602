"""One side of an exported training step, as a benchmark."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bench_runner.benchmarks.benchmark import Setup
from bench_runner.benchmarks.own_step import SAVED_STEP
from bench_runner.benchmarks.spec import TrainSpec
from bench_runner.benchmarks.step_settings import MicroBatch, joined, micro_batch_of
from bench_runner.benchmarks.step_watch import StepWatch
from bench_runner.exporting.isolation import without_bench_runner
from bench_runner.exporting.side import ExportedWork
from bench_runner.models.dropout import disable_dropout
from bench_runner.models.state import save_state
from bench_runner.models.training.objective import batch_positions
from bench_runner.models.training.updater import make_optimizer, widened
from bench_runner.models.training.user_step import BatchForm, set_up_step
from bench_runner.portable.fp16 import MOST_SKIPPED_STEPS, make_scaler
from bench_runner.portable.outputs import dense
from bench_runner.protocol import ExportSide
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs, on_host


class _GradientRecorder(torch.optim.Optimizer):
    """Keeps the gradients, and leaves the weights."""

    gradients: list[Tensor | None] | None = None

    def step(self, closure: Any = None) -> Any:
        weights = self.param_groups[0]["params"]
        if getattr(self, "found_inf", 0):  # A fused optimizer is left to skip and to unscale by itself.
            return
        scale = float(getattr(self, "grad_scale", None) or 1)
        self.gradients = [None if weight.grad is None else on_host(dense(weight.grad)) / scale for weight in weights]


class ExportedTraining(ExportedWork):
    """Timed: one step through `wrap`. The other sides take a bare one."""

    options: TrainSpec

    def __init__(self, setup: Setup, side: ExportSide) -> None:
        super().__init__(setup, side)
        self.load()
        torch.set_grad_enabled(True)
        module = self.loaded
        self._outputs: list[MicroBatch] = []
        self._items = batch_positions(len(self.inputs[0]) if self.inputs[0].dim() else 1)
        if self.verifying:
            disable_dropout(module)
            self.verifying(module)
        self._own_step = None
        if hasattr(module, SAVED_STEP):
            self._own_step = _OwnStepSide(self)
            return
        trained = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        self._names = list(trained)
        self._optimizer: Any = self._optimizer_for(list(trained.values()))
        self._step: Any = self._bare
        if self.side == "export":
            self._step = self.code["wrap"](module, self._optimizer, self._loss)

    def _optimizer_for(self, weights: list[Tensor]) -> torch.optim.Optimizer:
        if self.verifying:
            return _GradientRecorder(weights, {"fused": None})
        if self.options.optimizer == "none":
            return _NoUpdate(weights, {})
        return make_optimizer(weights, self.options, self.saved.get("optimizer"))

    def _loss(self, forward: Callable[..., Any], *inputs: Tensor, items: Tensor | None = None) -> Tensor:
        """Returns the loss of a batch, or of the micro-batch that holds these `items`."""

        def recording(*tensors: Tensor) -> Any:
            output = forward(*tensors)
            self._outputs.append(micro_batch_of(tensors, output))
            return output

        is_whole_batch = items is None or len(items) == len(self._items)
        selection = () if is_whole_batch else (items,)
        loss: Tensor = self.saved["objective"](recording if self.verifying else forward, inputs, *selection)
        return loss

    def _bare(self, *inputs: Tensor, items: Tensor) -> Tensor:
        loss = self._loss(self.loaded, *inputs)
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def step(self) -> None:
        if self._own_step:
            self._own_step.step()
            return
        self._step(*self.inputs, items=self._items)

    def record_call(self, call: int, record: RecordedOutputs, reseed: Callable[[], None]) -> None:
        if self._own_step:
            self._own_step.record_call(call, record, reseed)
            return
        # The first step, which traces or compiles, is taken back. So is one that fp16's scaler skips.
        restore = save_state(self.loaded)
        if call == 1:
            self._step(*self.inputs_of(-1), items=self._items)
        self._optimizer.gradients = None
        for _ in range(MOST_SKIPPED_STEPS):
            restore()
            reseed()
            self._outputs.clear()
            with without_bench_runner():
                loss = self._step(*self.inputs_of(call - 1), items=self._items)
            if self._optimizer.gradients:
                break
        pairs = zip(self._names, self._optimizer.gradients or (), strict=False)
        record.add_output(joined(self._outputs), None)
        record.is_accumulated = len(self._outputs) > 1
        record.losses.append(on_host(loss))
        record.add_gradients({name: widened(x) for name, x in pairs if x is not None})
        record.buffers = {name: on_host(buffer) for name, buffer in self.loaded.named_buffers()}
        record.is_fp16 = self.side == "export" and self._step.scaler.is_enabled()


class _OwnStepSide:
    """The user's own step, which the saved model carries. It is set up as in its measurement, and then wrapped."""

    def __init__(self, work: ExportedTraining) -> None:
        self._work = work
        saved = getattr(work.loaded, SAVED_STEP)
        self._module = work.loaded if saved["is_bare"] else work.loaded.inner
        self._form = BatchForm(**saved["form"])
        self._numbers = numbers = work.code["_numbers"]()
        self._scaler = make_scaler(work.device_type, numbers.loss_scale, enabled=numbers.autocast == torch.float16)
        self._optimizer: torch.optim.Optimizer | None = None
        self._step = set_up_step(
            saved["step"],
            self._module,
            work.device.torch_device,
            make_optimizer=self._make_optimizer,
            scaler=self._scaler,
            convert=lambda: None,
        )
        if work.side == "export":
            self._step = work.code["wrap"](self._module, self._optimizer, self._step)
        self._watch = StepWatch(self._step, work.loaded, work.device, self._scaler)

    def _make_optimizer(self) -> torch.optim.Optimizer:
        weights: list[Tensor] = [weight for weight in self._module.parameters() if weight.requires_grad]
        self._optimizer = make_optimizer(weights, self._work.options, self._work.saved.get("optimizer"))
        return self._optimizer

    def step(self) -> None:
        self._step(self._form.batch_of(self._work.inputs))

    def record_call(self, call: int, record: RecordedOutputs, reseed: Callable[[], None]) -> None:
        def record_on(index: int, into: RecordedOutputs) -> None:
            with without_bench_runner():
                self._watch.record(
                    lambda: self._form.batch_of(self._work.inputs_of(index)),
                    into,
                    reseed,
                    is_accumulated=self._numbers.accumulate > 1,
                )

        if call == 1:  # The first step traces or compiles.
            record_on(-1, RecordedOutputs())
        record_on(call - 1, record)
        record.is_fp16 = self._scaler.is_enabled()


class _NoUpdate(torch.optim.Optimizer):
    """Stands for `optimizer=none`."""

    def step(self, closure: Any = None) -> Any:
        return None
