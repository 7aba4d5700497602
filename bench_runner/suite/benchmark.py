"""What every benchmark shares: a seeded model and inputs, set to the experiment's precision and mode."""

import random
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy
import torch
from torch import Tensor, nn

from bench_runner.experiment.chunk import Chunk
from bench_runner.experiment.config import Config
from bench_runner.measure.device import Device
from bench_runner.models.layout import input_to_channels_last, weights_to_channels_last
from bench_runner.models.model import Model, describe_weights
from bench_runner.models.optimize import mode_for
from bench_runner.models.precision import cast_input, cast_weights
from bench_runner.models.source_files import defining_modules, hash_sources
from bench_runner.models.sources import build_model


def seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


class Benchmark(ABC):
    """Only `step` is timed. A benchmark owns its process, and sets process-wide switches."""

    name: ClassVar[str]
    training: ClassVar[bool] = False

    def __init__(self, config: Config, device: Device) -> None:
        self.config = config
        self.device = device
        self.batch_size = config.batch_size_of(self.name)
        self.generator = torch.Generator().manual_seed(config.seed)
        self.mode = mode_for(config, device.torch_device.type)
        self.facts: dict[str, Any] = {}  # columns that are known before any step
        self.wrap_s = 0.0
        device.set_up(config.precision, config.cudnn_benchmark)  # Refuses before a large model is built.

    def load_model(self) -> Model:
        """The model on the device, still with its own weight type."""
        torch.set_grad_enabled(True)
        seed_everything(self.config.seed)
        already_imported = set(sys.modules)
        model = build_model(self.config.model)
        self.facts["source_files"] = hash_sources(defining_modules(model.module), set(sys.modules) - already_imported)
        # Again, since research code often sets such switches when it is imported.
        self.device.set_up(self.config.precision, self.config.cudnn_benchmark)
        torch.set_grad_enabled(self.training)
        model.module.train(self.training)
        model.module.to(self.device.torch_device)
        return model

    def make_inputs(self, model: Model) -> tuple[Tensor, ...]:
        sides = model.chunk_sides(self.config.chunk_of(self.name))
        inputs = tuple(map(self.place, model.make_inputs(self.batch_size, sides, self.generator)))
        if any(map(nn.parameter.is_lazy, model.module.parameters())):
            with torch.no_grad():  # A lazy layer has no weights until it has seen an input.
                model.module(*(x.float() if x.is_floating_point() else x for x in inputs))
        shapes = [list(x.shape) for x in inputs]
        self.facts["input_shape"] = shapes[0] if len(shapes) == 1 else shapes
        self.facts["items"] = self.batch_size
        if sides and self.config.chunk_of(self.name) is None:
            self.facts["chunk_size"] = str((model.own_chunk or Chunk(sides=sides)).spelling)
        if sides and model.sample_rate:
            self.facts["chunk_samples"] = sides[-1]
            self.facts["audio_s"] = self.batch_size * sides[-1] / model.sample_rate
        return inputs

    def place(self, x: Tensor) -> Tensor:
        x = cast_input(x, self.config.precision).to(self.device.torch_device)
        return input_to_channels_last(x) if self.config.optimize.channels_last else x

    def optimize(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> Callable[..., Any]:
        """The forward pass in the experiment's precision and mode."""
        cast_weights(module, self.config.precision)
        if self.config.optimize.channels_last:
            weights_to_channels_last(module)
        self.facts.update(describe_weights(module))
        start = self.device.clock()
        forward = self.mode.wrap(module, inputs)
        self.wrap_s = self.device.clock() - start
        return forward

    @abstractmethod
    def step(self) -> None: ...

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

    @abstractmethod
    def problem(self) -> str | None:
        """Why the results so far cannot be right, if they cannot."""
