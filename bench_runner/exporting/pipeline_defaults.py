"""Tries an export with the options that a `pipeline` adds by itself: beams for speech, and sampling for text."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from bench_runner.benchmarks.generation.calls import GenerationCalls
from bench_runner.benchmarks.generation.options import with_new_tokens, with_options
from bench_runner.benchmarks.generation.texts import new_tokens_of, texts_of
from bench_runner.exporting.approximations import approximations_in
from bench_runner.exporting.observations import PIPELINE_BEAMS, BeamTrial, GeneratorKind, Sampling
from bench_runner.portable.arguments import Arguments
from bench_runner.portable.decoding import Decoding
from bench_runner.portable.generating import option_of
from bench_runner.verify.checks.words import GeneratedText, word_columns

_SAMPLED_TOKENS = 8
_TEXTS = 16
_LEAST_TEXTS = 8
_USUAL_S = 20  # after which the least texts are enough
_MOST_S = 90
_OTHER_WORDS = "This engine's beams can give other words (allow that with --max-wer, or tune with num_beams=5)."


def kind_of(model: Any) -> GeneratorKind:
    if model.main_input_name in ("input_features", "input_values"):
        return "speech"
    if model.main_input_name == "input_ids" and not model.config.is_encoder_decoder:
        return "text"
    return "other"


def half_type_in(folder: Path) -> str | None:
    """Returns the type that a pipeline loads the model of that folder in, if it is a half one."""
    file = folder / "config.json"
    if not file.is_file():
        return None
    config = json.loads(file.read_bytes())
    dtype = config.get("dtype") or config.get("torch_dtype")
    return dtype if dtype in ("float16", "bfloat16") else None


def against_defaults(model: Any, call: Arguments) -> dict[str, Any]:
    """Returns the keywords that keep a pipeline from decoding otherwise than the call does."""
    kind = kind_of(model)
    if kind == "speech":
        return {"num_beams": option_of(model, call, "num_beams") or 1}
    if kind == "text":
        return {"do_sample": bool(option_of(model, call, "do_sample"))}
    return {}


class PipelineDefaults:
    """Makes calls both in the model's own code and through `apply`, in turn and in one process."""

    def __init__(self, side: GenerationCalls, calls: Sequence[Arguments]) -> None:
        """`side` has the model with the export applied."""
        self._side = side
        self._model = side.module
        self._fast = side.module.generate
        self._own = self._fast.__wrapped__
        self._calls = calls

    def try_sampling(self) -> Sampling | None:
        """Returns what becomes of a sampled call, if the model is one for a text-generation pipeline."""
        if kind_of(self._model) != "text":
            return None
        call = with_options(self._calls[0], do_sample=True, temperature=0.7)
        call = with_new_tokens(self._model, call, _SAMPLED_TOKENS)
        if not self._is_taken(call):
            return "refused"
        texts, _ = self._timed(self._fast, call)
        own_texts, _ = self._timed(self._own, call)
        if texts == own_texts:
            return "the same tokens"
        return "other tokens"

    def try_beams(self, decoding: Decoding) -> BeamTrial | None:
        """Returns the words and the times with a speech pipeline's beams, if the model was measured without any."""
        has_beams = (option_of(self._model, self._calls[0], "num_beams") or 1) > 1
        if kind_of(self._model) != "speech" or has_beams or not decoding.takes_beams:
            return None
        calls = [with_options(call, num_beams=PIPELINE_BEAMS) for call in self._calls]
        runner = self._fast.path.runner
        may_change_words = bool(self._side.config.verify.max_wer)
        runner.engine.allow_on_trial(may_change_words)
        used = approximations_in(calls[:1], runner.engine, self._is_taken)
        needed = sorted({*decoding.proven, *used})
        runner.allow(Decoding(proven=needed))
        trial = BeamTrial(approximated=needed, columns={}, calls=0, time_s=0.0, baseline_time_s=0.0, problem=None)
        if not self._is_taken(calls[0]):  # which also warms it up
            is_for_words = runner.engine.changes_words and not may_change_words
            trial["problem"] = _OTHER_WORDS if is_for_words else "The engine does not take them."
            return trial
        texts: list[GeneratedText] = []
        own_texts: list[GeneratedText] = []
        for call in calls:
            new_texts, time_s = self._timed(self._fast, call)
            new_own_texts, baseline_time_s = self._timed(self._own, call)
            texts += new_texts
            own_texts += new_own_texts
            trial["calls"] += 1
            trial["time_s"] += time_s
            trial["baseline_time_s"] += baseline_time_s
            has_failed = texts != own_texts and not may_change_words
            if has_failed or _is_enough(len(texts), trial["time_s"] + trial["baseline_time_s"]):
                break
        trial["columns"] = word_columns(texts, own_texts)
        return trial

    def _is_taken(self, call: Arguments) -> bool:
        before = self._fast.counts.so_far()["fast"]
        self._side.generate(call)
        return bool(self._fast.counts.so_far()["fast"] > before)

    def _timed(self, generate: Callable[..., Any], call: Arguments) -> tuple[list[GeneratedText], float]:
        args, kwargs = call
        device = self._side.device
        torch.manual_seed(self._side.config.seed)
        device.synchronize()
        start = device.clock()
        output = generate(*args, **kwargs)
        device.synchronize()
        time_s = device.clock() - start
        return texts_of(new_tokens_of(self._model, call, output), self._side.tokenizer), time_s


def _is_enough(text_count: int, spent_s: float) -> bool:
    return text_count >= _TEXTS or spent_s >= _MOST_S or (text_count >= _LEAST_TEXTS and spent_s >= _USUAL_S)
