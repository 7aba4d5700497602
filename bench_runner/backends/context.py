"""What a benchmark tells its mode, beyond the config."""

from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from bench_runner.backends.artifact_cache import ArtifactCache, digest_of_weights, name_for
from bench_runner.backends.workload import Workload
from bench_runner.devices.device import Device
from bench_runner.models.state import describe_structure

Inputs = tuple[Tensor, ...]


@dataclass(frozen=True)
class Context:
    """The device, the caches and the calibration data that all programs of one benchmark are built with."""

    device: Device
    job_cache: ArtifactCache  # shared with the job's other experiments
    measurement_cache: ArtifactCache  # shared with this measurement's other processes
    code_name: str  # differs wherever the model's code or arguments do
    output_key: str | int | None
    calibration: Callable[[Inputs], list[Inputs]]  # gives batches like an example
    calibration_name: str  # differs wherever those batches do
    is_part: bool = False  # The module is one of several that are built for one model.
    report: Callable[[str], None] = lambda text: None  # takes a few words on how far a long step is
    # A quantized module's weights cannot be digested, so its quantizer names it.
    quantized_names: WeakKeyDictionary[nn.Module, str] = field(default_factory=WeakKeyDictionary)

    def name_of(self, module: nn.Module) -> str:
        """Returns a name for the caches that stands for the module's code, structure and weights."""
        if module in self.quantized_names:
            return self.quantized_names[module]
        return name_for(self.code_name, describe_structure(module), digest_of_weights(module))

    def calibration_for(self, workload: Workload) -> list[Inputs]:
        """Returns the calibration calls that lie in the workload's range, or else the workload's own."""
        samples = self.calibration(workload.example.tensors)
        if workload.shapes.is_fixed:
            return samples
        covered = [inputs for inputs in samples if workload.shapes.covers([x.shape for x in inputs])]
        own_calls = [call.tensors for call in workload.calls if workload.shapes.covers(call.shapes)]
        return covered or own_calls or [workload.example.tensors]

    @property
    def spent_s(self) -> float:
        """The time that this process has spent on exporting and quantizing."""
        return self.job_cache.spent_s + self.measurement_cache.spent_s
