"""Plain PyTorch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from bench_runner.experiment.config import Config
from bench_runner.models.precision import with_autocast


class Mode:
    settling_steps = 1  # the calls before the program has its final form

    def __init__(self, config: Config, device_type: str) -> None:
        self.config = config
        self.device_type = device_type

    def wrap(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> Callable[..., Any]:
        """The forward pass to time, autocast included."""
        return with_autocast(module, self.config.precision, self.device_type)

    def confirm(self, step: Callable[[], None]) -> None:
        """Raises Unsupported if steps do not run in this mode. It may take an untimed step to find out."""

    def counters(self) -> dict[str, int]:
        """Running totals, by column. What is recorded is their growth during the timed steps."""
        return {}

    def figures(self) -> dict[str, Any]:
        return {}
