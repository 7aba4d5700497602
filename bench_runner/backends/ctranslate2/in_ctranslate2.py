"""Runs `generate` in CTranslate2. transformers resolves the call, and this takes over its encoder and its loop."""

import ctypes
import json
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import ctranslate2
import torch
from torch import Tensor, nn

from bench_runner.portable.generation import BEAMS, Engine, decoder_start, stand_in
from bench_runner.status import NotFast, Unsupported

from .in_ctranslate2_beams import LOOSE_BEAMS, loose_beams_in
from .in_ctranslate2_decoding import Decoding, padding_of
from .in_ctranslate2_models import KINDS, Layout, Model, Whisper
from .in_ctranslate2_rules import cannot_honour, check_config, read_rules

LAYOUT_FILE = "layout.json"
_SOFT_PAUSE = 1
# The arguments that transformers would act on before its loop, or that the loop could not tell from its own
_REFUSED_ARGUMENTS = (
    "assistant_model",
    "custom_generate",
    "encoder_outputs",
    "position_ids",
    "return_token_timestamps",
    "synced_gpus",
)
_LOOP_ARGUMENTS = {
    "attention_mask",
    "decoder_attention_mask",
    "encoder_outputs",
    "logits_to_keep",
    "position_ids",
    "synced_gpus",
    "tokenizer",
    "use_cache",
}


class CTranslate2Engine(Engine):
    """A converted model, on the device. Calls from several threads queue for its one worker."""

    approximates = (BEAMS, *LOOSE_BEAMS)
    changes_words = LOOSE_BEAMS

    def __init__(self, folder: Path, compute_type: str, device: str | torch.device, threads: int | None = None) -> None:
        """`compute_type` is in CTranslate2's words. The threads are torch's by default."""
        self._folder = folder
        self._compute_type = compute_type
        self._device = torch.device(device)
        self._threads = threads or torch.get_num_threads()
        # By process. A fork has none of the worker threads, and would wait for them both to compute and to free it.
        self._models = {os.getpid(): self._load()}

    @property
    def model(self) -> Model:
        process = os.getpid()
        if process not in self._models:
            self._models[process] = self._load()
        return self._models[process]

    def _load(self) -> Model:
        device = self._device
        index = device.index
        if index is None:
            index = torch.cuda.current_device() if device.type == "cuda" else 0
        check_compute_type(self._compute_type, device.type, index)
        layout = Layout(**json.loads((self._folder / LAYOUT_FILE).read_text(encoding="utf-8")))
        kind = KINDS[layout.kind]
        # Loading sets the OpenMP threads of the thread that does it, and torch may share that OpenMP.
        with ThreadPoolExecutor(1) as loader:
            loading = loader.submit(
                kind.runtime_class,
                str(self._folder),
                device=device.type,
                device_index=index,
                compute_type=self._compute_type,
                intra_threads=self._threads,
            )
        return kind(loading.result(), layout)

    def running(self, model: Any) -> NoReturn:
        raise NotFast("CTranslate2 runs only whole calls of generate")

    def generate(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if len(args) > 2:
            raise cannot_honour("options of generate that are given by position")
        if model.training:
            raise cannot_honour("the dropout of a model in training mode")
        for name in _REFUSED_ARGUMENTS:
            if kwargs.get(name) is not None and kwargs[name] is not False:
                raise cannot_honour(name)
        if kwargs.get("cache_implementation") == "paged":
            raise cannot_honour("cache_implementation=paged")
        configs = [*args[1:], kwargs.get("generation_config"), model.generation_config]
        asks_for_dict = kwargs.get("return_dict_in_generate")
        if asks_for_dict is None:
            asks_for_dict = any(config is not None and config.return_dict_in_generate for config in configs)
        if asks_for_dict:
            raise cannot_honour("return_dict_in_generate, since it keeps its cache and scores to itself")

        kwargs = dict(kwargs)
        streamer = kwargs.pop("streamer", None)  # transformers would feed it the prompt before a refusal.
        running = stand_in(model)
        running.__class__ = _stand_in_class(running.__class__)
        running.taken_over = _Call(self, streamer)
        return running.generate(*args, **kwargs)

    def logits_along(self, model: Any, inputs: Mapping[str, Tensor], tokens: Tensor) -> Tensor:
        source = None
        if model.config.is_encoder_decoder:
            source = _Call(self, streamer=None).source_of(inputs)
            prompts = [decoder_start(model)] * len(tokens)
        else:
            rows = inputs["input_ids"].tolist()
            padding = padding_of(inputs.get("attention_mask"), len(rows))
            prompts = [row[start:] for row, start in zip(rows, padding, strict=True)]
        return self.model.logits_along(source, prompts, tokens.tolist()).to(model.device)


def check_compute_type(compute_type: str, device_type: str, index: int) -> None:
    """Raises Unsupported where CTranslate2 would fall back to another type, or has no such device."""
    if device_type not in ("cpu", "cuda") or (device_type == "cuda" and index >= ctranslate2.get_cuda_device_count()):
        raise Unsupported(f"This build of CTranslate2 finds no device {device_type}:{index}.")
    types = ctranslate2.get_supported_compute_types(device_type, index)
    if compute_type not in types:
        raise Unsupported(f"CTranslate2 has no {compute_type} on this device, only {', '.join(sorted(types))}.")


@cache
def _pause_openmp() -> Callable[[int], object]:
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", lambda kind: None)


def _end_torchs_threads() -> None:
    """Ends the OpenMP threads that this thread has used for torch, which starts new ones when it needs them.

    CTranslate2 shares torch's OpenMP. With more threads than cores, even idle ones, that sleeps between operators.
    """
    _pause_openmp()(_SOFT_PAUSE)


class _Call:
    """One call of `generate`. Whisper's may run the loop for several windows."""

    def __init__(self, engine: CTranslate2Engine, streamer: Any) -> None:
        self._engine = engine
        self._model = engine.model
        self._streamer = streamer
        self._features: Tensor | None = None
        self._encoded: Any = None

    def source_of(self, inputs: Mapping[str, Any]) -> Any:
        """Returns the encoder's input as the model takes it. A window whose language was detected is encoded once."""
        if not isinstance(self._model, Whisper):
            return inputs
        features = inputs["input_features"]
        if self._features is None or not torch.equal(features, self._features):
            _end_torchs_threads()
            self._encoded = self._model.encode(features)
            self._features = features
        return self._encoded

    def detect_language(self, features: Tensor, config: Any) -> Tensor:
        model = self._model
        assert isinstance(model, Whisper)
        self._check_beams(config)
        if config.decoder_start_token_id != model.layout.start or model.layout.no_timestamps is None:
            raise cannot_honour("the detection of a language with this generation config")
        encoded = self.source_of({"input_features": features})
        return torch.tensor(model.detect_language(encoded, set(config.lang_to_id.values())), device=features.device)

    def decode(self, input_ids: Tensor, processors: Any, criteria: Any, config: Any, inputs: dict[str, Any]) -> Any:
        """Takes the place of transformers' loop, which gets each prompt once for each beam."""
        check_config(config)
        self._check_beams(config)
        for name, value in inputs.items():
            if name not in _LOOP_ARGUMENTS and value is not None:
                raise cannot_honour(name)
        if inputs.get("synced_gpus"):
            raise cannot_honour("synced_gpus")

        input_ids = input_ids[:: config.num_beams]
        encoder_call = inputs.get("encoder_outputs")
        mask = inputs.get("attention_mask" if encoder_call is None else "decoder_attention_mask")
        padding = padding_of(None if mask is None else mask[:: config.num_beams], len(input_ids))
        if encoder_call is not None and any(padding):
            raise cannot_honour("a padded decoder_attention_mask, as condition_on_prev_tokens makes in a batch")

        rules = read_rules(config, processors, criteria, input_ids.shape[1], padding)
        for options in loose_beams_in(rules, bool(config.renormalize_logits)):
            if options not in self._engine.proven:
                raise NotFast(f"CTranslate2 can give other words for {options}. That needs a proof with verify.max_wer")
        # The user's own request was refused, so this is Whisper's, which compares the scores with a threshold.
        rules.returns_scores = bool(config.return_dict_in_generate)
        if rules.returns_scores and (config.output_attentions or config.output_hidden_states or config.output_logits):
            raise cannot_honour("output_attentions, output_hidden_states and output_logits")
        if (rules.timestamps or rules.no_speech or rules.returns_scores) and not isinstance(self._model, Whisper):
            raise cannot_honour("return_dict_in_generate, or Whisper's logits processors in another model")
        decoding = Decoding(self._model, input_ids, padding, rules, self._streamer)
        source = None if encoder_call is None else self.source_of(encoder_call["inputs"])
        _end_torchs_threads()
        return decoding.run(source, config)

    def _check_beams(self, config: Any) -> None:
        if config.num_beams == 1:
            return
        if config.early_stopping == "never":
            raise cannot_honour("early_stopping=never")
        if BEAMS not in self._engine.proven:
            raise NotFast(
                "num_beams: CTranslate2's beam search has rules of its own, and was not checked for this model"
            )


class _IdleEncoder(nn.Module):
    """Keeps the encoder's inputs for the loop, where transformers does not repeat them for each beam."""

    def forward(self, **kwargs: Any) -> dict[str, Any]:  # transformers passes everything only to a `kwargs`.
        return {"inputs": kwargs}


class _StandIn:
    """The methods that are replaced in the class of a model of transformers."""

    taken_over: _Call
    generation_config: Any

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise cannot_honour("a way of decoding that calls the model itself")

    def get_encoder(self, *args: Any, **kwargs: Any) -> nn.Module:
        return _IdleEncoder()

    def detect_language(
        self,
        input_features: Tensor,
        encoder_outputs: Any = None,
        generation_config: Any = None,
        num_segment_frames: int = 3000,
    ) -> Tensor:
        features = input_features[:, :, :num_segment_frames]
        return self.taken_over.detect_language(features, generation_config or self.generation_config)

    def _prepare_cache_for_generation(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _sample(
        self, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **inputs: Any
    ) -> Any:
        return self.taken_over.decode(input_ids, logits_processor, stopping_criteria, generation_config, inputs)

    _beam_search = _sample

    def _assisted_decoding(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise cannot_honour("assisted decoding, such as prompt_lookup_num_tokens")


@cache
def _stand_in_class(model_class: type) -> type:
    """transformers looks its loop up in the class, so an attribute of the stand-in would not do."""
    return type(model_class.__name__, (_StandIn, model_class), {"__module__": model_class.__module__})
