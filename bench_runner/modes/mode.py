"""What a mode does in a worker. As it stands, it is eager PyTorch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bench_runner.config.config import Config
from bench_runner.models.precision import with_autocast
from bench_runner.specs.columns import ByColumn


class Mode:
    replays_graphs = False  # A replayed CUDA graph allocates nothing, so its memory shows only while it is recorded.
    hides_operators = False  # Then the proof that the precision applies comes from watching the module run eagerly.
    unseen_bytes = 0  # what it holds outside torch's allocator

    def __init__(self, config: Config, device_type: str) -> None:
        self.config = config
        self.spec = config.optimize
        self.device_type = device_type

    def wrap(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> Callable[..., Any]:
        """The forward pass to time, autocast included."""
        return with_autocast(module, self.config.precision, self.device_type)

    def confirm(self, step: Callable[[], None]) -> None:
        """Raises Unsupported if steps do not run in this mode. It may take an untimed step to find out."""

    def save(self, path: Path) -> None:
        raise NotImplementedError

    def counters(self) -> dict[str, int]:
        """Running totals, by column. What is recorded is their growth during the timed steps."""
        return {}

    def figures(self) -> ByColumn:
        return {}
