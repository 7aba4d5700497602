"""One side of an export of `generate`, as a benchmark."""

import math
import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench_runner.backends.workload import Inputs
from bench_runner.benchmarks.benchmark import Setup
from bench_runner.benchmarks.generation.calls import FORCED_TOKENS, GenerationCalls
from bench_runner.benchmarks.generation.forced import (
    forced_logits,
    inputs_by_name,
    most_positions,
    prompt_length,
    window_of,
)
from bench_runner.benchmarks.generation.options import with_new_tokens
from bench_runner.exporting import generation_samples, layout
from bench_runner.exporting.alignment import restore_alignment
from bench_runner.exporting.isolation import without_bench_runner
from bench_runner.exporting.observations import SYNTHETIC, GenerationFacts, Observations
from bench_runner.exporting.other_ways import applied_copy
from bench_runner.exporting.pipeline_defaults import PipelineDefaults, against_defaults, half_type_in, kind_of
from bench_runner.exporting.record import ExportRecord
from bench_runner.exporting.replay_samples import MIX, some_of
from bench_runner.exporting.side import ExportedWork
from bench_runner.exporting.synthetic_samples import drawn
from bench_runner.models.examples.resizing import batch_size_of
from bench_runner.models.sources.hf.prompts import tokenizer_of
from bench_runner.portable.arguments import Arguments, CallForm
from bench_runner.portable.decoding import Decoding
from bench_runner.portable.generation import Engine
from bench_runner.protocol import GENERATED, ExportSide
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs

_COUNTED_CALLS = 6  # of the timed ones, whose tokens give the rates
_START_TOKENS = 4  # the most that a decoder starts from, as Whisper's does


class ExportedGeneration(GenerationCalls, ExportedWork):
    """Timed: each call of the saved model's own `generate`. On the export's side, that is after `apply`.

    So a call that goes to the model's own code counts as it does in the user's program. Synthetic input has no natural
    end, so each of its calls makes as many tokens as the real ones did on average.
    """

    def __init__(self, setup: Setup, side: ExportSide) -> None:
        self._request = side
        ExportedWork.__init__(self, setup, side)
        torch.set_grad_enabled(False)
        self.module = self._model
        self.notes_ties = self.side == "reference"
        self.form = self.saved["form"]
        self.added_options = self.saved["options"]
        self._steps: list[float] = []  # of each recorded call, for one window of its input
        if self.verifying:
            self.tokenizer = tokenizer_of(self.module)
            self.verified_items = sum(batch_size_of(inputs[:1]) for _, inputs in self.claim)
            if self.side == "reference":
                self.verifying(self.module)
        self.set_calls([drawn(call) for call in self.saved[MIX]])

    @cached_property
    def _model(self) -> Any:
        model: Any
        if self.side == "export":
            model = applied_copy(self.code, self.folder)
        else:
            with without_bench_runner():
                model = self.code["load"]()
            restore_alignment(model, layout.reference_module_in(self.folder))
        processor = self.folder / layout.PROCESSOR
        model.name_or_path = str(processor) if processor.is_dir() else ""
        return model

    @cached_property
    def _synthetic_tokens(self) -> int:
        facts = ExportRecord.load(self.folder).generation
        assert facts is not None
        return facts["steps"]

    def _take_input(self, path: str) -> None:
        self.saved = generation_samples.read_samples(path, self._model, self.config, self.saved["settings"])

    def _isolated(self) -> AbstractContextManager[None]:
        return without_bench_runner() if self.verifying else nullcontext()

    def call_of(self, inputs: Inputs) -> Arguments:
        call = super().call_of(inputs)
        if not self.saved["is_synthetic"]:
            return call
        count = self._synthetic_tokens
        limit = most_positions(self.module)
        if limit and self.module.config.is_encoder_decoder:
            count = min(count, limit - _START_TOKENS)
        elif limit:
            count = min(count, limit - prompt_length(self.module, call))
        return with_new_tokens(self.module, call, count)

    def generate(self, call: Arguments) -> Any:
        args, kwargs = call
        with self._isolated():
            return self.module.generate(*args, **kwargs)

    def logits_of(self, inputs: Inputs) -> Tensor:
        return self._forced_logits(self.form, inputs)

    def _forced_logits(self, form: CallForm, inputs: Inputs) -> Tensor:
        engine = self.module.generate.path.runner if self.side == "export" else Engine()
        with self._isolated():
            return forced_logits(engine, self.module, form.filled(inputs), FORCED_TOKENS, self.config.seed)

    def record_call(self, call: int, record: RecordedOutputs, reseed: Callable[[], None]) -> None:
        self._setup.report(f"text {call} of {len(self.claim)}")
        inputs = self.inputs_of(call - 1)
        earlier = len(record.texts)
        self.record_generation(call, inputs, record, self.saved["references"][call - 1])
        steps = max(len(text.tokens) for text in record.texts[earlier:]) + 1  # with the one that ends it
        self._steps.append(steps / self._windows_in(inputs))

    def _windows_in(self, inputs: Inputs) -> int:
        window = window_of(self.module)
        if not window:
            return 1
        return math.ceil(inputs_by_name(self.module, self.call_of(inputs))["input_features"].shape[-1] / window)

    def record(self, seed: int) -> RecordedOutputs:
        record = super().record(seed)
        if self._request.get("adds_own_samples"):
            own = self.read_samples(None)
            for number, (_, inputs) in enumerate(own["claim"], 1):
                recorded = record.awkward[f"{SYNTHETIC} {number}"] = RecordedOutputs()
                self.record_logits(self._forced_logits(own["form"], self.copied(inputs)), recorded)
        if self.side == "export":
            self._observe().save(Path(self._request["notes"]))
        return record

    def _observe(self) -> Observations:
        """Returns what the claim says beside the words and the speed-up."""
        counts = self.code["calls"](self.module)
        observations = Observations(library="transformers", takes_input=bool(counts["fast"]))
        observations.columns["fast_call_share"] = counts["fast"] / (counts["fast"] + counts["original"])
        observations.columns["fallback_reasons"] = list(counts["reasons"]) or None
        if not counts["fast"]:
            return observations
        self._setup.report("the rates")
        sizes = [shape["size"] for shape in self.work_sizes["calls"]]
        for index in some_of(sorted(range(len(sizes)), key=sizes.__getitem__), _COUNTED_CALLS):
            self.time_call(index)
        observations.generated = self.figures()[GENERATED]
        observations.columns |= self.parts_alone()
        observations.audio_s = self.saved["audio_s"]
        decoding = Decoding.load(self.folder)
        facts = observations.generation = GenerationFacts(
            kind=kind_of(self.module),
            approximated=list(decoding.proven),
            options=self.saved["settings"] | against_defaults(self.module, self.call_of(self.inputs)),
            steps=max(2, round(statistics.fmean(self._steps))),
            saved_in=half_type_in(self.folder / layout.PROCESSOR),
            sampling=None,
            beams=None,
        )
        if not self.saved["is_synthetic"]:
            self._setup.report("a pipeline's defaults")
            defaults = PipelineDefaults(self, [self.call_of(self.copied(inputs)) for _, inputs in self.claim])
            facts["sampling"] = defaults.try_sampling()
            facts["beams"] = defaults.try_beams(decoding)
        return observations
