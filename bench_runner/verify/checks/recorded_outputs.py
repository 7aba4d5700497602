"""What consecutive calls of a model gave."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from bench_runner.portable.outputs import dense, main_output, named_values
from bench_runner.verify.checks.dropout_calls import DropoutCalls
from bench_runner.verify.checks.words import GeneratedText

Values = dict[str, list[Tensor]]  # by name, one for each call
Statistic = tuple[Literal["size", "variance"], str]  # and what it is of: the output or the gradient
_SMALL = 2**14  # Larger gradients are summed over the calls. A small one's sum may cancel to little but rounding.


def on_host(tensor: Tensor) -> Tensor:
    """Returns a copy on the CPU, since the model or a CUDA graph may write to its output again."""
    return dense(tensor.detach()).to("cpu", copy=True)


def _attention_mask(inputs: Sequence[object], output: Tensor) -> Tensor | None:
    """Returns the input that has a 1 for each real position of the output, and a 0 for its padding."""
    if output.is_nested or output.dim() < 2:
        return None
    masks = [
        on_host(x).bool()
        for x in inputs
        if isinstance(x, Tensor) and not x.is_nested and x.shape == output.shape[:2] and ((x == 0) | (x == 1)).all()
    ]
    # Token types are zeros and ones too, but fewer of them are ones. A mask of the padding itself has an empty row.
    return max((mask for mask in masks if mask.any(1).all()), key=lambda mask: int(mask.sum()), default=None)


@dataclass
class RecordedOutputs:
    """One side of a comparison. A benchmark fills it in `record_call`."""

    outputs: Values = field(default_factory=dict)
    main: str | None = None  # the output that the task is about
    attention_masks: list[Tensor | None] = field(default_factory=list)  # of each call, if its input has one
    texts: list[GeneratedText] = field(default_factory=list)  # of free decoding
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

    def add_output(self, output: Any, key: str | int | None, inputs: Sequence[object] = ()) -> None:
        """Records each value in one call's output. `key` says which is the main one, and `inputs` what is padding."""
        main = main_output(output, key)
        self.attention_masks.append(_attention_mask(inputs, main))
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
