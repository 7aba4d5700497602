"""What consecutive calls of a model gave."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from bench_runner.portable.outputs import dense, main_output, named_values
from bench_runner.verify.checks.dropout_calls import DropoutCalls

Values = dict[str, list[Tensor]]  # by name, one for each call
Statistic = tuple[Literal["size", "variance"], str]  # and what it is of: the output or the gradient
_SMALL = 2**14  # Larger gradients are summed over the calls. A small one's sum may cancel to little but rounding.


def on_host(tensor: Tensor) -> Tensor:
    """Returns a copy on the CPU, since the model or a CUDA graph may write to its output again."""
    return dense(tensor.detach()).to("cpu", copy=True)


@dataclass
class RecordedOutputs:
    """One side of a comparison. A benchmark fills it in `record_call`."""

    outputs: Values = field(default_factory=dict)
    main: str | None = None  # the output that the task is about
    losses: list[Tensor] = field(default_factory=list)
    gradients: Values = field(default_factory=dict)
    buffers: dict[str, Tensor] = field(default_factory=dict)  # in training, after the last call
    updates: dict[str, Tensor] = field(default_factory=dict)  # what the user's step added to each weight, in all calls
    bf16_weights: dict[str, Tensor] = field(default_factory=dict)  # those weights, if they are too coarse to hold it
    awkward: dict[str, "RecordedOutputs"] = field(default_factory=dict)  # a call on each awkward input that was taken
    draws: list["RecordedOutputs"] = field(default_factory=list)  # with dropout on, the first calls on one input
    spreads: dict[Statistic, list[float]] = field(default_factory=dict)  # and from all, how much the results vary
    dropout_calls: DropoutCalls | None = None  # in eager mode, if they are the same in each of those
    draws_random_numbers: bool = False
    has_dropout: bool = False  # that was switched off
    is_fp16: bool = False
    is_accumulated: bool = False
    update_error: float | None = None  # of the built-in step's optimizer, against the reference's
    update_rounding: float | None = None  # the error that bf16 weights add to its updates

    def add_output(self, output: Any, key: str | int | None) -> None:
        """Records each value in one call's output. `key` says which is the main one."""
        main = main_output(output, key)
        for name, value in named_values(output):
            self.outputs.setdefault(name, []).append(on_host(value))
            if value is main:
                self.main = name

    def add_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        """Records one call's gradients, by the names of their parameters."""
        for name, gradient in gradients.items():
            calls = self.gradients.setdefault(name, [])
            if calls and gradient.numel() > _SMALL:
                calls[-1] = gradient + calls[-1]
            else:
                calls.append(gradient)

    def results(self) -> Iterator[Tensor]:
        """Yields every call's loss and outputs."""
        yield from self.losses
        for calls in self.outputs.values():
            yield from calls

    def has_nan(self) -> bool:
        return any(value.isnan().any() for value in self.results())
