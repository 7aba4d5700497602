"""What `train` and `pipeline` need of a training step, be it ours or the user's."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from bench_runner.backends.workload import Inputs
from bench_runner.core.columns import Figures
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs

Marks = list[tuple[str, Any]]  # each with the stage that ends there


class TrainingStep(Protocol):
    """Trains a benchmark's model, in the benchmark's setting."""

    stages: Sequence[str]

    def batch_of(self, tensors: Inputs) -> Any:
        """Returns the batch that `train_on` takes for the tensors of a workload's call."""

    def train_on(self, batch: Any, marks: Marks) -> Tensor:
        """Makes one update, marks the end of each stage, and returns the loss. It does not wait for the device."""

    def record(self, call: int, batch: Callable[[], Any], record: RecordedOutputs, reseed: Callable[[], None]) -> None:
        """Records a step, and leaves the weights as they were. `batch` returns a fresh copy for each attempt."""

    def after_first_step(self) -> None:
        """Gives the benchmark the facts and warnings that only a step shows."""

    def is_settled(self) -> bool:
        """Whether fp16 has found its loss scale."""

    def skipped_steps(self) -> int | None:
        """Returns the steps whose gradients overflowed, or None if there is no loss scale."""

    def figures(self) -> Figures:
        """Returns the columns that are known after the last step."""

    def problem(self) -> str | None:
        """Returns why the steps so far are no real training, if they are not. All ranks call it together."""
