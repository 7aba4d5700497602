"""What a benchmark tells its mode, beyond the config."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from bench_runner.backends.artifact_cache import ArtifactCache, digest_of_weights, name_for
from bench_runner.devices.device import Device
from bench_runner.models.state import describe_structure

Inputs = tuple[Tensor, ...]


@dataclass(frozen=True)
class Context:
    device: Device
    shared: ArtifactCache  # with the job's other experiments
    own: ArtifactCache  # with this measurement's other processes
    code_name: str  # differs wherever the model's code or arguments do
    output_key: str | int | None
    calibration: Callable[[Inputs], list[Inputs]]  # gives batches like an example
    calibration_name: str  # differs wherever those do

    def name_of(self, module: nn.Module) -> str:
        return name_for(self.code_name, describe_structure(module), digest_of_weights(module))

    @property
    def spent_s(self) -> float:
        """What this process has spent on exporting and quantizing."""
        return self.shared.spent_s + self.own.spent_s
