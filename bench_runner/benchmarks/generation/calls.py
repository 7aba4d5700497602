"""Times and records real calls of `generate`, whatever runs them."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from bench_runner.backends.workload import Inputs
from bench_runner.benchmarks.generation.forced import inputs_by_name
from bench_runner.benchmarks.generation.options import up_to_first_token
from bench_runner.benchmarks.generation.texts import new_tokens_of, noting_ties, texts_of
from bench_runner.benchmarks.timed_calls import TimedCalls
from bench_runner.core.columns import Figures
from bench_runner.portable.arguments import Arguments, CallForm
from bench_runner.protocol import GENERATED, CallShape, Generated
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs

FORCED_TOKENS = 8
FORCED_CALLS = 3  # Each runs the encoder or the prompt once more.


class GenerationCalls(TimedCalls):
    """Timed: each call of `generate` to the model's own stop, on an input that is already on the device.

    Each call has a seed of its own, so two sides that sample draw the same tokens. A subclass sets the attributes
    below, and gives its calls to `set_calls`.
    """

    module: Any  # the model of transformers
    form: CallForm
    added_options: dict[str, Any]
    tokenizer: Any = None
    notes_ties = False  # as a reference does, through a hook on the model

    def generate(self, call: Arguments) -> Any:
        raise NotImplementedError

    def logits_of(self, inputs: Inputs) -> Tensor:
        """Returns the logits along `FORCED_TOKENS` seeded tokens."""
        raise NotImplementedError

    def refusal_of_last_call(self) -> str | None:
        """Returns why the last call went to the model's own code, if it did."""
        return None

    def call_of(self, inputs: Inputs) -> Arguments:
        args, kwargs = self.form.filled(inputs)
        return args, kwargs | self.added_options

    def run(self, inputs: Inputs) -> Any:
        return self.generate(self.call_of(inputs))

    def set_calls(self, calls: Sequence[Inputs]) -> None:
        self._generated: dict[int, Generated] = {}
        super().set_calls(calls)

    def shape_of(self, inputs: Inputs, kind: int) -> CallShape:
        """Each token brings a new shape, so no call's is rare. A padded input's size is that of its mask."""
        shape = super().shape_of(inputs, kind=0)
        mask = inputs_by_name(self.module, self.call_of(inputs)).get("attention_mask")
        if mask is not None:
            shape["size"] = int(mask.sum())
        return shape

    def time_call(self, index: int) -> float:
        torch.manual_seed(self.config.seed + index)
        seconds = super().time_call(index)
        lengths = list(map(len, new_tokens_of(self.module, self.call_of(self.inputs), self.output)))
        refusal = self.refusal_of_last_call()
        self._generated[index] = Generated(call=index, tokens=sum(lengths), steps=max(lengths), refusal=refusal)
        return seconds

    def figures(self) -> Figures:
        return super().figures() | {GENERATED: list(self._generated.values())}

    def parts_alone(self) -> dict[str, float]:
        shapes = self.work_sizes["calls"]
        ranked = sorted(range(len(shapes)), key=lambda index: shapes[index]["size"])
        typical = tuple(map(self.placed_copy, self.calls[ranked[(len(ranked) - 1) // 2]]))
        call = up_to_first_token(self.module, self.call_of(typical))
        return {"first_token_s": self.least_time_of(lambda: self.generate(call))}

    def record_generation(
        self, number: int, inputs: Inputs, record: RecordedOutputs, references: Sequence[str | None] = ()
    ) -> None:
        """Adds the texts of the call with that number, from 1 on, and for the first calls their forced logits."""
        call = self.call_of(inputs)
        with noting_ties(self.module, call) if self.notes_ties else nullcontext(set[frozenset[int]]()) as ties:
            output = self.generate(call)
        rows = new_tokens_of(self.module, call, output)
        record.texts += texts_of(rows, self.tokenizer, references, frozenset(ties))
        if number <= FORCED_CALLS:
            self.record_logits(self.logits_of(inputs), record)

    @staticmethod
    def record_logits(logits: Tensor, record: RecordedOutputs) -> None:
        logits = logits.float()
        # What all tokens share changes no choice, and would hide an error.
        record.add_output({"logits": logits - logits.nan_to_num(neginf=0).mean(-1, keepdim=True)}, None)
