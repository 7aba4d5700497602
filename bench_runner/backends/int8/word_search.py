"""Finds the layers of a generating model that must stay in float, for its words to meet their limit in a runtime."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin

from bench_runner.backends.artifact_cache import name_for
from bench_runner.backends.context import Context, Inputs
from bench_runner.backends.generation import GenerationWork
from bench_runner.backends.int8.repair import FloatLayers, known, least_passing
from bench_runner.backends.int8.sensitivity import by_sensitivity
from bench_runner.config.config import Config
from bench_runner.portable.arguments import Arguments
from bench_runner.portable.generation import Engine
from bench_runner.status import NotFast

# The limit must hold with the word error enlarged so, if it is also to hold on texts that the search has not seen.
_MARGIN = 1.5
_RANKED_TOKENS = 16
_RANKED_TEXTS = 4


@dataclass(frozen=True)
class WordSearch:
    """The search for the fewest float layers with which the words are within `verify.max_wer`. A job makes it once."""

    config: Config
    context: Context
    model: Any
    work: GenerationWork
    name: str  # differs wherever the model or the runtime does
    layers: Sequence[str]
    rounds: str  # the value of `precision.quantize` whose rounding matters in this runtime
    write: Callable[[Path, Sequence[str]], object]  # fills a folder, with all but those layers in int8
    load: Callable[[Path], Engine]

    def choose(self) -> FloatLayers:
        """Returns the layers that the user named, or else those that the search finds."""
        precision = self.config.precision
        limit = self.config.verify.max_wer
        if precision.float_layers is not None:
            return FloatLayers(known(precision.float_layers, self.layers))
        if not (limit and self.work.word_error):
            return FloatLayers([])
        name = name_for(self.name, precision.quantize, self.context.calibration_name, limit)
        entry = self.context.job_cache.get(f"repair-{name}", lambda _: asdict(self._search(limit)))
        return replace(FloatLayers(**entry.facts), seconds=entry.seconds)

    def _search(self, limit: float) -> FloatLayers:
        try:
            if self._passes([], limit):
                return FloatLayers([])
            ranked = self._ranked_layers()
            count = least_passing(lambda count: self._passes(ranked[:count], limit), len(ranked))
        except NotFast as refusal:
            return FloatLayers([], warning=f"No sensitive layers were looked for, since {refusal}.")
        if count is None:
            warning = "Keeping its sensitive layers in float did not bring int8 well within max_wer, so none is."
            return FloatLayers([], warning=warning)
        return FloatLayers(ranked[:count])

    def _passes(self, float_layers: Sequence[str], limit: float) -> bool:
        assert self.work.word_error
        setting = f"int8 with {len(float_layers)} of {len(self.layers)} layers in float"
        self.context.report(f"trying {setting}")
        self.context.job_cache.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.context.job_cache.folder) as folder:
            self.write(Path(folder), float_layers)
            error = self.work.word_error(self.load(Path(folder)))
        print(f"{setting}: a word error of {error:.1%}, which must be at most {limit / _MARGIN:.1%}")
        return error * _MARGIN <= limit

    def _ranked_layers(self) -> list[str]:
        """Returns the layers, the most sensitive first."""

        @torch.no_grad()
        def rank(_: Path) -> dict[str, Any]:
            forced = TeacherForced(self.model)
            layers = [f"model.{name}" for name in self.layers]
            samples = forced.samples(self.work.calibration())
            ranked = by_sensitivity(forced, layers, samples, self.rounds, self.context.report)
            return {"layers": [name.removeprefix("model.") for name in ranked]}

        name = name_for(self.name, self.context.calibration_name)
        ranked: list[str] = self.context.job_cache.get(f"sensitivity-{name}", rank).facts["layers"]
        return ranked


class TeacherForced(nn.Module):
    """Gives the logits along a text that the model has generated, in one forward pass."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def samples(self, calls: Sequence[Arguments]) -> list[Inputs]:
        """Returns the first item of a few calls, each with its tokens. One window of speech is many positions."""
        samples: list[Inputs] = []
        for call in calls[:_RANKED_TEXTS]:
            source = main_input(self.model, call)[:1]
            mask = call[1].get("attention_mask")
            if mask is not None and not source.is_floating_point():
                source = source[:, mask[0].bool()]
            plain = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
            tokens = GenerationMixin.generate(self.model, source, max_new_tokens=_RANKED_TOKENS, **plain)
            samples.append((source, tokens))
            if source.is_floating_point():
                break
        return samples

    def forward(self, source: Tensor, tokens: Tensor) -> Tensor:
        inputs = {"input_ids": tokens}
        if self.model.config.is_encoder_decoder:
            inputs = {_input_name(self.model): source, "decoder_input_ids": tokens}
        logits: Tensor = self.model(**inputs, use_cache=False).logits
        return logits.softmax(-1)  # An error in an unlikely token changes no word.


def main_input(model: Any, call: Arguments) -> Tensor:
    """Returns a call's prompt, or its encoder's input. For Whisper, that is one whole window."""
    args, kwargs = call
    main: Tensor = next(x for x in (*args, kwargs.get("inputs"), kwargs.get(_input_name(model))) if x is not None)
    if model.config.model_type == "whisper":
        return nn.functional.pad(main, (0, 2 * model.config.max_source_positions - main.shape[-1]))
    return main


def _input_name(model: Any) -> str:
    return str(getattr(model, "encoder", model).main_input_name)
