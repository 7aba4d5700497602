"""The `generate` benchmark."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.backends.compile.mode import CompileMode
from bench_runner.backends.int8.in_torch import quantize_in_torch
from bench_runner.backends.program import Program
from bench_runner.backends.quantization_job import QuantizationJob
from bench_runner.backends.workload import Workload
from bench_runner.benchmarks.benchmark import Benchmark, Setup
from bench_runner.benchmarks.spec import GenerateSpec
from bench_runner.models.examples.source import Use
from bench_runner.models.precision import prove_precision, with_autocast
from bench_runner.portable.arguments import CallForm
from bench_runner.portable.compiling import begin_step
from bench_runner.portable.entry_points import Unchanged, redirect
from bench_runner.portable.outputs import holds_no_numbers
from bench_runner.status import Unsupported
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs

Watcher = Callable[[Tensor, Tensor], Tensor]  # a logits processor: from the tokens so far and the scores, the scores


class Generating(nn.Module):
    """Greedy decoding of a fixed number of tokens. A call gives the logits along a forced sequence."""

    def __init__(self, inner: Any, form: CallForm, options: GenerateSpec, seed: int) -> None:
        super().__init__()
        self.inner = inner
        self._form = form
        self._seed = seed
        self._options: dict[str, Any] = {
            "max_new_tokens": options.new_tokens,
            "min_new_tokens": options.new_tokens,
            "do_sample": False,
            "num_beams": 1,
            "use_cache": options.cache != "none",
            "disable_compile": True,
        }
        if options.cache == "static":
            self._options["cache_implementation"] = "static"

    def generate(self, tensors: tuple[Tensor, ...], watcher: Watcher) -> Any:
        from transformers import LogitsProcessorList

        args, kwargs = self._form.filled(tensors)
        self._is_prompt = True
        return self.inner.generate(*args, **kwargs, **self._options, logits_processor=LogitsProcessorList([watcher]))

    def decode_in(self, graphed: Callable[..., Any], eager: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs each token as a step of the CUDA graphs. The prompt runs eagerly, since it makes the cache."""
        if self._is_prompt:
            self._is_prompt = False
            return eager(*args, **kwargs)
        begin_step()
        return graphed(*args, **kwargs)

    def forward(self, *tensors: Tensor) -> Tensor:
        """Returns the logits along fixed tokens, since one token that flipped would change all the rest."""
        logits: list[Tensor] = []
        generator = torch.Generator().manual_seed(self._seed)

        def force(_: Tensor, scores: Tensor) -> Tensor:
            logits.append(scores.clone())
            # Special tokens lie at the vocabulary's ends.
            tokens = torch.randint(scores.shape[1] // 8, scores.shape[1] // 2, (len(scores), 1), generator=generator)
            return torch.full_like(scores, -torch.inf).scatter_(1, tokens.to(scores.device), 0.0)

        self.generate(tensors, force)
        return torch.stack(logits, 1)


class GenerateBenchmark(Benchmark):
    """Timed: one call of the model's `generate`, from a prompt that is on the device, and the wait for the device.

    Each token is marked on the device's own timeline when its scores are ready.
    """

    options: GenerateSpec

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        takes_any_shape = self.config.optimize.is_eager or isinstance(self.mode, CompileMode)
        if setup.is_for_export or not takes_any_shape:
            what = "An export" if setup.is_for_export else f"optimize={self.config.optimize.mode}"
            raise Unsupported(f"{what} holds one call of one shape, and generating makes many. Use default or compile.")
        model = self.load_model()
        inner: Any = model.bare_module
        if not (hasattr(inner, "can_generate") and inner.can_generate()):
            raise Unsupported(
                f"{type(inner).__name__} is no model of transformers that generates. Use suite=inference."
            )
        self.workload = self.make_workload(model)
        self.inputs = self.workload.example.tensors
        self._check_length(inner.config.get_text_config(decoder=True), inner.config.is_encoder_decoder)
        self.convert(model.module)
        form = self.workload.example.form or CallForm.of_tensors([spec.name for spec in model.inputs])
        self._generating = Generating(inner, form, self.options, self.config.seed).eval()
        self._apply_setting(inner)
        self._generate = with_autocast(self._generating.generate, self.precision, self.device_type)
        self.facts["new_tokens"] = self.options.new_tokens
        self.work_sizes |= {"tokens": self.batch_size * self.options.new_tokens, "work": self.batch_size}
        self._marks: list[Any] = []
        self._last_scores: Tensor | None = None

    @property
    def use(self) -> Use:
        return "generation"

    def _check_length(self, decoder: Any, has_encoder: bool) -> None:
        """Raises if the prompt and the new tokens are more than the decoder has positions for."""
        limit = getattr(decoder, "max_target_positions", None) or getattr(decoder, "max_position_embeddings", None)
        prompt = self.inputs[0].shape[-1]
        if has_encoder or self.inputs[0].is_floating_point():  # The decoder starts from one token.
            prompt = 1
        if limit and prompt + self.options.new_tokens > limit:
            raise ValueError(
                f"The model holds {limit:,} tokens, and is asked for {self.options.new_tokens:,} after {prompt:,}. "
                "Lower suite.generate.new_tokens or chunk_size."
            )

    def _apply_setting(self, inner: nn.Module) -> None:
        """Quantizes the model, and sends its calls through the mode's program."""
        spec = self.config.optimize
        self._forced = with_autocast(self._generating, self.precision, self.device_type)
        if self.precision.quantize == "int8" and spec.fuses_int8:
            raise Unsupported("Compiled int8 holds one call of one shape. Use precision=int8_dynamic.")
        quantization = None
        if self.precision.quantize:
            quantization = QuantizationJob(self.config, self.context)
            quantize_in_torch(quantization, self._generating, Workload.of_tensors(self.inputs))
        elif not self.verifying:
            prove_precision(inner, lambda: self._forced(*self.inputs), self.precision)
        has_graphs = spec.compile_mode and self.device_type == "cuda"
        if has_graphs and (self.options.cache == "dynamic" or self.mode.changes_module):
            raise Unsupported("CUDA graphs need the whole model and suite.generate.cache=static.")
        self._build_decoder(inner).quantization = quantization
        if self.verifying:
            self._example_calls.append((self._forced, self.inputs))

    def _build_decoder(self, inner: nn.Module) -> Program:
        """Returns the program that `generate` now calls. Its shapes change with each token, so it has no example."""
        calls = Workload.of_tensors((), is_whole_step=False)
        if self.mode.changes_module:
            return self.build_program(inner, calls)
        if self.config.optimize.is_eager:
            self.programs.append(Program(self.config, inner))
            return self.programs[-1]
        eager = Unchanged(inner)
        program = self.build_program(eager, calls)
        if self.mode.replays_graphs:
            redirect(inner, partial(self._generating.decode_in, program.forward, eager))
        else:
            redirect(inner, program.forward)
        return program

    def _mark(self, _: Tensor, scores: Tensor) -> Tensor:
        self._marks.append(self.device.mark())
        self._last_scores = scores if len(self._marks) == self.options.new_tokens + 1 else None
        return scores

    def step(self) -> None:
        self._marks = [self.device.mark()]
        self._generate(self.inputs, self._mark)

    def after_step(self) -> dict[str, float]:
        start, first, *further = self._marks
        if len(further) + 1 != self.options.new_tokens:
            raise ValueError(f"The model generated {len(further) + 1} tokens in place of {self.options.new_tokens}.")
        scores = self._last_scores
        self._last_scores = None
        self._has_numbers = scores is not None and not holds_no_numbers(scores)
        between = self.device.between
        return {"first_token": between(start, first), "next_token": between(first, further[-1]) / len(further)}

    def record_call(self, call: int, record: RecordedOutputs, reseed: Callable[[], None]) -> None:
        record.add_output({"logits": self._forced(*self.inputs_of_call(call))}, None)

    def problem(self) -> str | None:
        if self._has_numbers:
            return None
        return "The logits hold NaN or nothing but infinities."
