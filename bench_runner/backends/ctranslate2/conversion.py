"""Converts a module in memory with CTranslate2's loaders. It needs no checkpoint and no tokenizer."""

import copy
import json
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from ctranslate2.converters.transformers import BartLoader
from torch import nn

from bench_runner.backends.ctranslate2.architectures import check_layers, loader_for
from bench_runner.backends.ctranslate2.in_ctranslate2 import LAYOUT_FILE
from bench_runner.backends.ctranslate2.in_ctranslate2_models import Layout
from bench_runner.backends.ctranslate2.quantization import Int8, is_product, weighted_layers
from bench_runner.status import Unsupported

# The loaders name these tokens in the converted config. None is in the vocabulary, so none gets a special treatment.
_NO_TOKENIZER = SimpleNamespace(
    bos_token="<s>", eos_token="</s>", unk_token="<unk>", pad_token="<pad>", convert_ids_to_tokens=str
)
# What the loaders read from a config, and transformers has since fixed in the architecture's code
_FIXED_IN_CODE = {
    "bart": {"normalize_before": False, "normalize_embedding": True},
    "marian": {"normalize_before": False, "normalize_embedding": False},
    "mbart": {"normalize_before": True, "normalize_embedding": True},
    "pegasus": {"normalize_before": True, "normalize_embedding": False},
}
_LIMITS = ("max_position_embeddings", "max_target_positions", "sliding_window")
_EPSILONS = ("layer_norm_epsilon", "layer_norm_eps", "rms_norm_eps")


def whisper_tokens(model: Any) -> dict[str, Any]:
    """Returns the fields of a Whisper's layout, which come from its generation config. Other models have none."""
    if model.config.model_type != "whisper":
        return {}
    config = model.generation_config
    ends = torch.tensor(config.eos_token_id or []).reshape(-1).tolist()
    if len(ends) != 1 or config.decoder_start_token_id is None:
        raise Unsupported(
            "CTranslate2 needs one eos_token_id and a decoder_start_token_id in Whisper's generation config."
        )
    size = model.config.vocab_size
    return {
        "frames": 2 * model.config.max_source_positions,
        "start": config.decoder_start_token_id,
        "end": ends[0],
        "no_timestamps": getattr(config, "no_timestamps_token_id", None),
        "languages": sorted(getattr(config, "lang_to_id", {}).values()),
        "banned_first": [token for token in config.begin_suppress_tokens or () if token < size],
    }


def convert(model: Any, folder: Path, floats: str = "float32", int8: Int8 | None = None) -> dict[str, int]:
    """Writes the model, with that type of floats. Returns how many products are in `int8`, and how many in `float`."""
    check_layers(model)
    with torch.no_grad():
        spec = _spec_of(model)
        layout = _name_tokens(spec, model)
        layers = weighted_layers(spec)
        in_int8: set[str] = set()
        if int8:
            in_int8 = int8.quantize(spec, model)
        else:
            spec.validate()
            spec.optimize(quantization=floats)
    spec.save(str(folder))
    (folder / LAYOUT_FILE).write_text(json.dumps(asdict(layout)), encoding="utf-8")
    products = set(filter(is_product, layers))
    return {"int8": len(products & in_int8), "float": len(products - in_int8)}


def _spec_of(model: Any) -> Any:
    loader = loader_for(model)
    if model.config.model_type == "marian":  # Its own loader drops the padding token, whose embedding may be trained.
        loader = BartLoader()
    module = _copy_on_cpu(model)  # Loaders delete layers, and edit the config.
    for key, value in _FIXED_IN_CODE.get(model.config.model_type, {}).items():
        setattr(module.config, key, value)
    try:
        spec = loader.get_model_spec(module)
        if model.config.model_type == "whisper":
            return spec
        loader.set_config(spec.config, module, _NO_TOKENIZER)
    except (AttributeError, KeyError, NotImplementedError, TypeError, ValueError) as error:
        reason = f"{type(error).__name__}: {error}"
        raise Unsupported(f"CTranslate2's converter cannot read this {type(model).__name__} ({reason}).") from error
    for key in _EPSILONS:
        if getattr(model.config, key, None):
            spec.config.layer_norm_epsilon = getattr(model.config, key)
    return spec


def _copy_on_cpu(model: Any) -> Any:
    copies: dict[int, Any] = {}
    for tensor in chain(model.parameters(), model.buffers()):
        values = tensor.detach().to("cpu", copy=True)
        copies[id(tensor)] = nn.Parameter(values, requires_grad=False) if isinstance(tensor, nn.Parameter) else values
    return copy.deepcopy(model, copies)


def _name_tokens(spec: Any, model: Any) -> Layout:
    """Gives the spec a vocabulary in which each token is named by its id. Returns the model's layout."""
    size = len(spec.decoder.embeddings.weight)
    names = list(map(str, range(size)))
    layout = Layout("Generator", size, most_positions=_most_positions(model.config))
    if model.config.model_type == "whisper":
        layout = replace(layout, kind="Whisper", **whisper_tokens(model))
        _name_whisper_tokens(spec, names, layout)
        spec.register_vocabulary(names)
    elif model.config.is_encoder_decoder:
        source_size = len(spec.encoder.embeddings[0].weight)
        layout = replace(layout, kind="Translator", source_vocabulary_size=source_size)
        if model.config.model_type == "m2m_100":
            layout = replace(layout, unplaced_token=model.config.pad_token_id)
        spec.config.decoder_start_token = None  # Each call gives it.
        spec.register_source_vocabulary(list(map(str, range(source_size))))
        spec.register_target_vocabulary(names)
    else:
        spec.register_vocabulary(names)
    return layout


def _name_whisper_tokens(spec: Any, names: list[str], layout: Layout) -> None:
    """CTranslate2 finds Whisper's special tokens by their names."""
    spec.config.suppress_ids = []
    spec.config.suppress_ids_begin = layout.banned_first
    spec.config.lang_ids = layout.languages
    spec.config.alignment_heads = []
    names[layout.end] = "<|endoftext|>"
    if layout.no_timestamps is None:
        # It reads a missing name as the end token. That then both starts a transcript and says "no timestamps".
        embeddings = spec.decoder.embeddings.weight.clone()
        embeddings[layout.end] = embeddings[layout.start]
        spec.decoder.embeddings.weight = embeddings
        return
    names[layout.start] = "<|startoftranscript|>"
    names[layout.no_timestamps] = "<|notimestamps|>"
    if layout.no_timestamps - 1 not in (layout.start, layout.end, *layout.languages):
        names[layout.no_timestamps - 1] = "<|nospeech|>"
    if layout.languages:  # A token with an empty name marks a multilingual model.
        plain = next(token for token, name in enumerate(names) if name.isdigit() and token not in layout.languages)
        names[plain] = ""


def _most_positions(config: Any) -> int | None:
    """Returns the length up to which no table of positions ends, no window slides and no rotary scale switches."""
    limits = [getattr(config, key, None) for key in _LIMITS]
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        limits.append(rope.get("original_max_position_embeddings"))
    limits += [_most_positions(getattr(config, part)) for part in config.sub_configs if getattr(config, part, None)]
    return min(filter(None, limits), default=None)
