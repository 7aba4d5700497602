"""The `train` benchmark."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bench_runner.experiment.config import Config
from bench_runner.experiment.suite_config import TrainOptions
from bench_runner.measure import ranks
from bench_runner.measure.device import Device
from bench_runner.models.objective import Objective
from bench_runner.models.updater import Updater
from bench_runner.status import Unsupported
from bench_runner.suite.benchmark import Benchmark, Samples

STAGES = ("forward", "backward", "optimizer")


class Train(Benchmark):
    """Timed: one training step on a batch that is already on the device, and the wait for the device.

    - forward: the model and the loss
    - backward: scaling the loss, and the backward pass
    - optimizer: unscaling, the update, fp16's master copies, and freeing the gradients

    Stages are marked on the device's own timeline, so timing them adds no wait between them.
    """

    name = "train"
    training = True

    def __init__(self, config: Config, device: Device, is_verifying: bool = False) -> None:
        super().__init__(config, device, is_verifying)
        options = config.suite.benchmarks[self.name]
        assert isinstance(options, TrainOptions)
        self.options, self.model = options, (model := self.load_model())
        self.objective = Objective(model, config.model.loss, self.generator)
        self.inputs, self.objective.target = self.make_batch(model)
        self._weights = weights = [p for p in model.module.parameters() if p.requires_grad]
        if not weights:
            raise Unsupported("The model has no trainable parameters.")
        if is_verifying:  # The weights must stay those of the reference.
            options = options.model_copy(update={"optimizer": "none"})
        self.updater = Updater(weights, options, config.precision, device.torch_device.type)
        self.convert(model.module)
        self.adapt(model.module)
        self.forward = self.optimize(self._on_all_ranks(model.module), self.inputs)
        self.updater.start()
        self._steps = 0
        self._first_bad_step: int | None = None

    def adapt(self, module: nn.Module) -> None:
        """The last chance to change the module."""

    def _on_all_ranks(self, module: nn.Module) -> nn.Module:
        if ranks.count() == 1:
            return module
        if self.config.optimize.mode == "jit":
            raise Unsupported("A trace would leave out the exchange of gradients between the ranks.")
        device = self.device.torch_device
        ids = [device.index] if device.type == "cuda" else None
        return DistributedDataParallel(module, ids, find_unused_parameters=self.options.find_unused_parameters)

    def sample(self, count: int) -> Samples:
        ranks.line_up()
        return super().sample(count)

    def step(self) -> None:
        mark = self.device.mark
        start = mark()
        loss = self.objective(self.forward, self.inputs)
        forward_end = mark()
        self.updater.backward(loss)
        backward_end = mark()
        self.updater.update()
        self._marks = (start, forward_end, backward_end, mark())
        self._loss = loss.detach()

    def note_loss(self, loss: float) -> None:
        self._steps += 1
        if self._first_bad_step is None and not math.isfinite(loss):
            self._first_bad_step = self._steps

    def after_step(self) -> dict[str, float]:
        self.note_loss(self._loss.item())
        stages = dict(zip(STAGES, (self.device.between(*pair) for pair in pairwise(self._marks)), strict=True))
        if self.updater.optimizer is None:
            del stages["optimizer"]
        return stages

    def is_settled(self) -> bool:
        return not self.updater.is_searching_for_scale

    def counters(self) -> dict[str, int]:
        skipped = self.updater.skipped_steps
        return super().counters() | ({} if skipped is None else {"skipped_steps": skipped})

    def figures(self) -> dict[str, Any]:
        return super().figures() | {"loss_scale": self.updater.loss_scale}

    def jitter_weights(self, share: float) -> None:
        for weight in self._weights:
            noise = torch.empty(weight.shape).uniform_(1 - share, 1 + share, generator=self.generator)
            weight.data.mul_(noise.to(weight.device))

    def result(self) -> dict[str, list[Tensor]]:
        loss, gradients = self.updater.gradients_of(lambda: self.objective(self.forward, self.verification_inputs))
        return {"loss": [loss], "gradients": gradients}

    def problem(self) -> str | None:
        if self._first_bad_step == 1:
            return "The loss is NaN or infinite from the first step."
        if self._first_bad_step:
            return f"The loss turned NaN or infinite at step {self._first_bad_step}. Try a lower suite.{self.name}.lr."
        return None


build = Train
