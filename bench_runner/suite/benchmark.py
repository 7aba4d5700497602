"""What every benchmark shares: a seeded model and inputs, set to the experiment's precision and mode."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy
import torch
from torch import Tensor, nn

from bench_runner.experiment.config import Config
from bench_runner.experiment.model_config import MODELS_OWN_LOSS
from bench_runner.measure import ranks
from bench_runner.measure.device import Device
from bench_runner.models.layout import input_to_channels_last, weights_to_channels_last
from bench_runner.models.model import Model, describe_weights, disable_dropout
from bench_runner.models.objective import needs_target, target_in_advance
from bench_runner.models.optimize import mode_for
from bench_runner.models.precision import cast_input, cast_weights
from bench_runner.models.sources import build_model
from bench_runner.suite.verification_input import batch_from_file

Samples = dict[str, list[float]]  # the seconds of each step, by stage


def seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def _chunk_axes(model: Model, sides: tuple[int, ...]) -> tuple[int, ...]:
    return sides if len(sides) == 2 else sides * max(spec.shape.count("chunk") for spec in model.inputs)


class Benchmark(ABC):
    """Only `step` is timed. A benchmark owns its process, and sets process-wide switches."""

    name: ClassVar[str]
    training: ClassVar[bool] = False

    def __init__(self, config: Config, device: Device, is_verifying: bool = False) -> None:
        self.is_verifying = is_verifying
        self.config = config
        self.device = device
        self.shares = ranks.count() if config.suite.benchmarks[self.name].shares_batch else 1
        self.batch_size = config.batch_size_of(self.name) // self.shares  # on this rank
        self.generator = torch.Generator().manual_seed(config.seed + ranks.own())
        self.mode = mode_for(config, device.torch_device.type)
        self.facts: dict[str, Any] = {"world_size": ranks.count()}  # columns that are known before any step
        self.wrap_s = 0.0
        device.set_up(config.precision, config.cudnn_benchmark)  # Refuses before a large model is built.

    def load_model(self) -> Model:
        """The model on the device, still with its own weight type."""
        torch.set_grad_enabled(True)
        seed_everything(self.config.seed)
        model = build_model(self.config.model)
        self.facts.update(model.facts)
        # Again, since research code often sets such switches when it is imported.
        self.device.set_up(self.config.precision, self.config.cudnn_benchmark)
        torch.set_grad_enabled(self.training)
        model.module.train(self.training)
        if self.is_verifying:
            disable_dropout(model.module)
        model.module.to(self.device.torch_device)
        # Only if it is what runs. A frozen trace or an AOT program has its own weights, and these must then be freed.
        self.eager_module = model.module if self.config.optimize.mode == "eager" else None
        return model

    def settle_chunk(self, model: Model) -> tuple[int, ...]:
        """The size of the input's chunk axes, which is also recorded."""
        chunk = model.chunk_or_own(self.config.chunk_of(self.name), self.training)
        sides = model.sides(chunk)
        if chunk:
            self.facts["chunk_size"] = str(chunk.spelling)
            self.facts["chunk_samples"] = sides[-1] if model.audio else None
        return sides

    def make_batch(self, model: Model) -> tuple[tuple[Tensor, ...], Tensor | None]:
        """The model's arguments, on the device, and the target if it does not depend on the output."""
        sides = self.settle_chunk(model)
        inputs = tuple(
            self.place(model.make_tensor(spec, self.batch_size, sides, self.generator)) for spec in model.inputs
        )
        shapes = [list(x.shape) for x in inputs]
        self.facts["input_shape"] = shapes[0] if len(shapes) == 1 else shapes
        items = self.batch_size * self.shares
        self.facts.update(items=items, work=items * math.prod(_chunk_axes(model, sides)))
        if sides and model.audio:
            self.facts["audio_s"] = items * sides[-1] / model.audio.sample_rate

        passes_target = self.config.model.loss == MODELS_OWN_LOSS and (self.training or needs_target(model))
        target = None
        if model.labels and (self.training or passes_target):
            target = model.make_tensor(model.labels, self.batch_size, sides, self.generator)
        elif passes_target:
            target = target_in_advance(model, inputs, self.generator)
        if target is not None:
            target = (cast_input(target, self.config.precision) if passes_target else target).to(
                self.device.torch_device
            )
            inputs = (*inputs, target) if passes_target else inputs
        if any(map(nn.parameter.is_lazy, model.module.parameters())):
            with torch.no_grad():  # A lazy layer has no weights until it has seen an input.
                model.module(*(x.float() if x.is_floating_point() else x for x in inputs))
        if self.is_verifying:
            self.verification_inputs = self._other_inputs(model, sides) + inputs[len(model.inputs) :]
        return inputs, target

    def _other_inputs(self, model: Model, sides: tuple[int, ...]) -> tuple[Tensor, ...]:
        """Not the ones that were traced, so that a branch or value which was baked in shows."""
        generator = torch.Generator().manual_seed(self.config.seed + 1)
        inputs = [model.make_tensor(spec, self.batch_size, sides, generator) for spec in model.inputs]
        if path := self.config.verify.input:
            sample_rate = model.audio.sample_rate if model.audio else None
            inputs[0] = batch_from_file(path, inputs[0].shape, sample_rate, self.config.data)
        return tuple(map(self.place, inputs))

    def note_real_input(self, x: Tensor) -> None:
        """A user's data set decides its own shapes, so the row is to have those and not the planned ones."""
        planned, real = self.facts["input_shape"], list(x.shape)
        if isinstance(planned[0], list) or real == planned:
            return
        growth = math.prod(real) / math.prod(planned)
        self.facts.update(input_shape=real, items=len(x) * self.shares, work=self.facts["work"] * growth)
        if "audio_s" in self.facts:
            self.facts["audio_s"] *= growth
        warning = f"The data's batches have the shape {real}, not the {planned} of batch_size and chunk_size."
        self.facts.setdefault("warnings", []).append(warning)

    def place(self, x: Tensor) -> Tensor:
        x = cast_input(x, self.config.precision).to(self.device.torch_device)
        return input_to_channels_last(x) if self.config.optimize.channels_last else x

    def convert(self, module: nn.Module) -> None:
        """Gives the weights the experiment's type and layout."""
        cast_weights(module, self.config.precision)
        if self.config.optimize.channels_last:
            weights_to_channels_last(module)
        self.facts.update(describe_weights(module))

    def optimize(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> Callable[..., Any]:
        """The forward pass in the experiment's precision and mode."""
        start = self.device.clock()
        forward = self.mode.wrap(module, inputs)
        self.wrap_s += self.device.clock() - start
        return forward

    @abstractmethod
    def step(self) -> None: ...

    def sample(self, count: int) -> Samples:
        """Times that many steps, each from an idle device to an idle device."""
        step, synchronize, clock = self.step, self.device.synchronize, self.device.clock
        totals: list[float] = []
        seconds = {"step": totals}
        for _ in range(count):
            synchronize()
            start = clock()
            step()
            synchronize()
            totals.append(clock() - start)
            for stage, value in self.after_step().items():
                seconds.setdefault(stage, []).append(value)
        return seconds

    def full_step(self) -> None:
        """A step on a whole batch."""
        self.step()

    def settle(self) -> None:  # noqa: B027
        """Called between the warm-up and the timed steps."""

    def progress(self) -> dict[str, float]:
        """The `loss` of the last steps, if there is one to show."""
        return {}

    def parts_alone(self) -> dict[str, float]:
        """Columns from timing the step's parts on their own. No step follows it."""
        return {}

    def after_step(self) -> dict[str, float]:
        """Called after each step, once the device is idle. Returns the seconds of the step's stages."""
        return {}

    def release(self) -> None:  # noqa: B027
        """Frees what the last step left behind and the next would free."""

    def is_settled(self) -> bool:
        """False while steps are not yet the kind to time."""
        return True

    def counters(self) -> dict[str, int]:
        """Running totals, by column. What is recorded is their growth during the timed steps."""
        return self.mode.counters()

    def figures(self) -> dict[str, Any]:
        """Columns that are known after the last step."""
        return self.mode.figures()

    def jitter_weights(self, share: float) -> None:
        """Moves each weight at random by up to that share of itself, as rounding would."""
        raise NotImplementedError

    def result(self) -> dict[str, list[Tensor]]:
        """What is verified, on the CPU: `outputs` with the `main` one, or the `loss` and the `gradients`."""
        raise NotImplementedError

    @abstractmethod
    def problem(self) -> str | None:
        """Why the results so far cannot be right, if they cannot."""
