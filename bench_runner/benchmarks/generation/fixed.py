"""Greedy decoding of a fixed number of tokens, from a prompt of one size."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from bench_runner.backends.generation import GenerationWork
from bench_runner.backends.workload import Workload
from bench_runner.benchmarks.benchmark import Setup
from bench_runner.benchmarks.generation.engines import EngineBuilder, generating_module
from bench_runner.benchmarks.generation.forced import ForcedLogits, most_positions, prompt_length
from bench_runner.benchmarks.generation.options import up_to_first_token
from bench_runner.benchmarks.spec import GenerateSpec
from bench_runner.models.examples.source import Use
from bench_runner.portable.arguments import Arguments, CallForm
from bench_runner.portable.outputs import holds_no_numbers
from bench_runner.status import NotFast, Unsupported
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs


class FixedGeneration(EngineBuilder):
    """Timed: one call of the model's `generate`, from a prompt that is on the device, and the wait for the device.

    In PyTorch, each token is marked on the device's own timeline when its scores are ready. A runtime may run its own
    loop, so its first token is timed in a call of its own.
    """

    options: GenerateSpec

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        assert self.options.new_tokens is not None
        self._new_tokens = self.options.new_tokens
        model = self.load_model()
        self._module = generating_module(model, self.options)
        self.workload = self.make_workload(model)
        self.inputs = self.workload.example.tensors
        form = self.workload.example.form or CallForm.of_tensors([spec.name for spec in model.inputs])
        args, kwargs = form.filled(self.inputs)
        lengths = dict.fromkeys(("max_new_tokens", "min_new_tokens"), self._new_tokens)
        self._call = (args, kwargs | {"do_sample": False, "num_beams": 1} | (self.options.kwargs or {}) | lengths)
        self._check_length()
        self.convert(model.module)

        self._forced = ForcedLogits(self._module, form, self._new_tokens, self.config.seed)
        work = GenerationWork([self._call], has_static_cache=self.options.cache == "static")
        self._engine = self.build_engine(self._forced, work, Workload.of_tensors(self.inputs)).engine
        self.facts["new_tokens"] = self._new_tokens
        self.work_sizes |= {"tokens": self.batch_size * self._new_tokens, "work": self.batch_size}
        self._marks_tokens = not self.config.optimize.has_own_allocator
        self._marks: list[Any] = []
        self._last_scores: Tensor | None = None
        self._has_numbers = True

    @property
    def use(self) -> Use:
        return "generation"

    def _check_length(self) -> None:
        """Raises if the prompt and the new tokens are more than the decoder has positions for."""
        limit = most_positions(self._module)
        prompt = prompt_length(self._module, self._call)
        if limit and prompt + self._new_tokens > limit:
            raise ValueError(
                f"The model holds {limit:,} tokens, and is asked for {self._new_tokens:,} after {prompt:,}. "
                "Lower suite.generate.new_tokens or chunk_size."
            )

    def _generate(self, call: Arguments) -> None:
        try:
            self._engine.generate(self._module, *call)
        except NotFast as refusal:
            raise Unsupported(f"optimize={self.config.optimize.mode} does not take this call. {refusal}.") from None

    def _mark(self, _: Tensor, scores: Tensor) -> Tensor:
        self._marks.append(self.device.mark())
        self._last_scores = scores if len(self._marks) == self._new_tokens + 1 else None
        return scores

    def step(self) -> None:
        from transformers import LogitsProcessorList

        args, kwargs = self._call
        if self._marks_tokens:
            self._marks = [self.device.mark()]
            kwargs = kwargs | {"logits_processor": LogitsProcessorList([self._mark])}
        self._generate((args, kwargs))

    def after_step(self) -> dict[str, float]:
        if not self._marks_tokens:
            return {}
        start, first, *further = self._marks
        if len(further) + 1 != self._new_tokens:
            raise ValueError(f"The model generated {len(further) + 1} tokens in place of {self._new_tokens}.")
        scores = self._last_scores
        self._last_scores = None
        self._has_numbers = scores is not None and not holds_no_numbers(scores)
        between = self.device.between
        return {"first_token": between(start, first), "next_token": between(first, further[-1]) / len(further)}

    def parts_alone(self) -> dict[str, float]:
        if self._marks_tokens:
            return {}
        call = up_to_first_token(self._module, self._call)
        return {"first_token_s": self.least_time_of(lambda: self._generate(call))}

    def record_call(self, call: int, record: RecordedOutputs, reseed: Callable[[], None]) -> None:
        record.add_output({"logits": self._forced(*self.inputs_of_call(call))}, None)

    def problem(self) -> str | None:
        if self._has_numbers:
            return None
        return "The logits hold NaN or nothing but infinities."
