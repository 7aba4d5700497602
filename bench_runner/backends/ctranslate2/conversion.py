"""Converts a module in memory with CTranslate2's loaders. It needs no checkpoint and no tokenizer."""

import copy
import json
from collections.abc import Collection, Iterator
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from ctranslate2.converters.transformers import BartLoader
from ctranslate2.specs import model_spec
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from bench_runner.backends.ctranslate2.architectures import check_layers, loader_for
from bench_runner.backends.ctranslate2.in_ctranslate2 import LAYOUT_FILE
from bench_runner.backends.ctranslate2.in_ctranslate2_models import Layout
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
_EPSILONS = ("layer_norm_epsilon", "layer_norm_eps", "rms_norm_eps")
_FLOAT_WEIGHT = "float_copy"


def linear_layers(model: nn.Module) -> list[str]:
    """Returns the names of the layers that int8 applies to."""
    return [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D)]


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


def convert(model: Any, folder: Path, compute_type: str, float_layers: Collection[str] = ()) -> dict[str, int]:
    """Writes the model with its weights in that type. Returns how many products are in `int8`, and how many `float`."""
    check_layers(model)
    with torch.no_grad():
        spec = _spec_of(model)
        layout = _name_tokens(spec, model)
        in_float = []
        if compute_type.startswith("int8"):
            in_float = _weights_to_keep(spec, [model.get_submodule(name) for name in float_layers])
        products = [scope for scope, _ in _weighted(spec) if "embeddings" not in scope]
        _optimize(spec, compute_type, in_float)
    spec.save(str(folder))
    (folder / LAYOUT_FILE).write_text(json.dumps(asdict(layout)), encoding="utf-8")

    if not compute_type.startswith("int8"):
        return {"float": len(products)}
    quantized = set(products) - set(in_float)
    return {"int8": len(quantized), "float": len(products) - len(quantized)}


def _spec_of(model: Any) -> Any:
    loader = loader_for(model)
    if model.config.model_type == "marian":  # Its own loader drops the padding token, whose embedding may be trained.
        loader = BartLoader()
    module = _copy_on_cpu(model)  # Loaders delete layers and edit the config, and int8 scales weights in place.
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
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [
        getattr(config, key, None) for key in ("max_position_embeddings", "max_target_positions", "sliding_window")
    ]
    if rope.get("rope_type") == "longrope":
        limits.append(rope.get("original_max_position_embeddings"))
    return min(filter(None, limits), default=None)


def _weighted(spec: Any) -> Iterator[tuple[str, Any]]:
    """Yields the scope and the spec of each layer that int8 would round."""
    for name, value in spec.variables().items():
        scope, _, key = name.rpartition("/")
        if key == "weight" and isinstance(value, Tensor):
            yield scope, model_spec.index_spec(spec, scope)


def _weights_to_keep(spec: Any, float_layers: list[Any]) -> list[str]:
    """Returns the scopes of the convolutions, which never run in int8, and of those that hold one of these layers.

    Loaders fuse, reorder and tie weights, so a layer is found by the values of its largest row.
    """
    rows = []
    for layer in float_layers:
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        rows.append(weight[weight.abs().amax(1).argmax()].cpu())

    def holds(weight: Tensor, row: Tensor) -> bool:
        return weight.shape[1] == len(row) and bool((weight[weight[:, 0] == row[0]] == row).all(1).any())

    return [
        scope
        for scope, layer in _weighted(spec)
        if layer.weight.dim() > 2 or any(holds(layer.weight, row) for row in rows)
    ]


def _optimize(spec: Any, compute_type: str, in_float: list[str]) -> None:
    """Shares equal weights, and lowers all but those of these scopes.

    On loading, CTranslate2 lowers every variable that is named `weight`, and only then resolves aliases. Each layer
    computes in the type of the weight that it finds. So a weight stays in float if it is an alias of another name.
    """
    spec.validate()
    layers = {scope: model_spec.index_spec(spec, scope) for scope in in_float}
    kept = {scope: model_spec.PyTorchVariable(layer.weight.tensor.clone()) for scope, layer in layers.items()}
    for layer in layers.values():
        layer.weight = model_spec.OPTIONAL
    spec.optimize(quantization=compute_type)
    for scope, weight in kept.items():
        holder = next(other for other in kept if kept[other].equal(weight))
        if holder == scope:
            vars(layers[scope])[_FLOAT_WEIGHT] = weight
        layers[scope].weight = f"{holder}/{_FLOAT_WEIGHT}"
