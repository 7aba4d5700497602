"""Free decoding of real prompts or recordings, to the model's own stop."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bench_runner.backends.artifact_cache import ArtifactCache, name_for
from bench_runner.backends.generation import GenerationWork
from bench_runner.backends.workload import Call, Inputs, Workload
from bench_runner.benchmarks.benchmark import ProgramSource, Setup
from bench_runner.benchmarks.generation.calls import FORCED_TOKENS, GenerationCalls
from bench_runner.benchmarks.generation.engines import EngineBuilder, generating_module
from bench_runner.benchmarks.generation.forced import ForcedLogits, inputs_by_name
from bench_runner.benchmarks.generation.options import added_options, describe_decoding
from bench_runner.benchmarks.generation.source import HeldOutPrompts, PromptSource, timed_of
from bench_runner.benchmarks.generation.texts import new_tokens_of, texts_of
from bench_runner.benchmarks.real_calls.sample import RealCall
from bench_runner.benchmarks.spec import GenerateSpec
from bench_runner.models.examples.source import Use
from bench_runner.models.model import Model
from bench_runner.models.sources.hf.prompts import tokenizer_of
from bench_runner.models.sources.script.calls import RecordedCalls
from bench_runner.portable.arguments import Arguments
from bench_runner.portable.generating import option_of
from bench_runner.portable.generation import Engine
from bench_runner.status import NotFast, Unsupported
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs
from bench_runner.verify.checks.words import GeneratedText, word_error

_WHISPER_FRAMES_PER_S = 100


class FreeGeneration(GenerationCalls, EngineBuilder):
    """Runs the calls in the mode's engine. One that it refuses goes to the model's own code, as in an export."""

    options: GenerateSpec

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._refusal: str | None = None
        model = self.load_model()
        calibration_key, key = self.config.sample_sources(self.name)
        real = self.source.calls_of(key)
        assert real.form is not None
        self.form = real.form
        self.warnings += real.warnings
        self.facts["source_files"] |= real.source_files
        self.facts["example_hash"] = real.digest
        is_recorded = isinstance(model.example, RecordedCalls)
        self.added_options = added_options(
            self.module, self.form.filled(real.typical.tensors), self.options, is_recorded
        )
        self.timed = timed_of(real, is_brief=self.config.verify.stage == "screen")
        self._note_calls(real.typical)
        self.held_out: list[RealCall] = []
        if self.verifying:
            self.held_out = HeldOutPrompts(real, self.config).for_check(self.sample_set or "few")
            self.verified_items = sum(call.items for call in self.held_out)
            self.notes_ties = self.config.optimize.is_eager
            self.tokenizer = tokenizer_of(self.module)
        self._shares_source = calibration_key == key
        self.convert(model.module)

        typical = self._placed(real.typical)
        self.forced = ForcedLogits(self.module, self.form, FORCED_TOKENS, self.config.seed)
        work = GenerationWork(
            calls=[self.call_of(typical), *(self.call_of(self._placed(call)) for call in self._extremes())],
            has_static_cache=self.options.cache != "none",
            calibration=lambda: [self.call_of(self._placed(call)) for call in self._calibration_calls()],
            word_error=self._word_error_of,
        )
        workload = Workload([Call(typical, self.form)])
        self.program = self.build_engine(self.forced, work, workload)
        if setup.is_for_export:
            self.program_sources.append(ProgramSource(self.program, self.module, self.module, workload, False))
        self.set_calls([call.tensors for call in self.timed])
        if not setup.is_for_export:  # They would count towards the peak.
            self.timed = []

    @property
    def use(self) -> Use:
        return "generation"

    def bind_input(self, model: Model) -> Model:
        """Leaves the model as it is, since its own `generate` takes the calls."""
        self.module = generating_module(model, self.options)
        folder = self._setup.exports_dir or self._setup.cache_dir / "exports"
        self.source = PromptSource.of(self.config, self.name, model, ArtifactCache(folder, user=self.name))
        return model

    def _placed(self, call: RealCall) -> Inputs:
        return tuple(map(self.placed_copy, call.tensors))

    def _extremes(self) -> list[RealCall]:
        return [choose(self.timed, key=lambda call: call.size) for choose in (min, max)]

    def _note_calls(self, typical: RealCall) -> None:
        """Records what one pass gets through, and how it decodes."""
        call = self.call_of(typical.tensors)
        shapes = [list(x.shape) for x in typical.tensors]
        self.facts["input_shape"] = shapes[0] if len(shapes) == 1 else shapes
        self.facts["calls"] = len(self.timed)
        self.facts["preparation_s"] = sum(call.preparation_s for call in self.timed) or None
        self.facts["decoding"] = describe_decoding(self.module, call)
        self.facts["new_tokens"] = option_of(self.module, call, "max_new_tokens")
        items = sum(call.items for call in self.timed)
        self.work_sizes |= {"items": items, "work": items}
        audio_s = sum(map(self._audio_s_of, self.timed))
        if audio_s:
            self.work_sizes["audio_s"] = audio_s

    def _audio_s_of(self, call: RealCall) -> float:
        """Whisper's features are padded, so those of a script or an example show their length only by their mask."""
        mask = inputs_by_name(self.module, self.call_of(call.tensors)).get("attention_mask")
        if call.audio_s or mask is None or self.module.config.model_type != "whisper":
            return call.audio_s
        return float(mask.sum()) / _WHISPER_FRAMES_PER_S

    # The calls

    def generate(self, call: Arguments) -> Any:
        args, kwargs = call
        try:
            output = self.program.engine.generate(self.module, args, kwargs)
        except NotFast as refusal:
            self._refusal = str(refusal)
        else:
            self._refusal = self.program.engine.why_slow()
            return output
        return self.module.generate(*args, **kwargs)

    def refusal_of_last_call(self) -> str | None:
        return self._refusal

    def after_first_step(self) -> None:
        """Refuses a row that would only measure the model's own code under the engine's name."""
        sizes = [shape["size"] for shape in self.work_sizes["calls"]]
        refusal = self._refusal
        for size in (min(sizes), max(sizes)):
            if self._refusal:
                self.time_call(sizes.index(size))
        if self._refusal:
            raise Unsupported(f"optimize={self.config.optimize.mode} takes none of these calls. {refusal}.")
        super().after_first_step()

    # The check

    def calls_to_verify(self) -> Iterable[int]:
        return range(1, len(self.held_out) + 1)

    def logits_of(self, inputs: Inputs) -> Tensor:
        logits: Tensor = self.forced(*inputs)
        return logits

    def record_call(self, call: int, record: RecordedOutputs, reseed: Callable[[], None]) -> None:
        real = self.held_out[call - 1]
        self._setup.report(f"text {call} of {len(self.held_out)}")
        self.record_generation(call, self._placed(real), record, real.references)

    # Calibration

    def _calibration_name(self) -> str:
        return name_for(self.source.name, self.options.kwargs, self.options.new_tokens)

    def _calibration_calls(self) -> list[RealCall]:
        key, _ = self.config.sample_sources(self.name)
        return HeldOutPrompts(self.source.calls_of(key), self.config).for_calibration(self._shares_source)

    def _calibration(self, example: Inputs) -> list[Inputs]:
        return list(map(self._placed, self._calibration_calls()))

    def _calibration_texts(self, engine: Engine) -> list[GeneratedText]:
        tokenizer = tokenizer_of(self.module)
        texts = []
        for index, real in enumerate(self._calibration_calls()):
            call = self.call_of(self._placed(real))
            torch.manual_seed(self.config.seed + index)
            output = engine.generate(self.module, *call)
            texts += texts_of(new_tokens_of(self.module, call, output), tokenizer)
        return texts

    @cached_property
    def _own_calibration_texts(self) -> list[GeneratedText]:
        return self._calibration_texts(Engine())

    def _word_error_of(self, engine: Engine) -> float:
        engine.allow_on_trial(may_change_words=True)
        return word_error(self._calibration_texts(engine), self._own_calibration_texts)
