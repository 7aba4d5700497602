"""Reads what a sentence-transformers repository does before and after its transformer. It needs no torch."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench_runner.core.tree import Tree

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in a module's folder, the preferred one first

# Each mode of pooling with its flag in the old layout, in the order in which their embeddings are joined.
_MODE_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid", "LeakyReLU", "ELU", "Mish", "Softplus")
# For each module, the keys of its config that are followed, or that change no result.
_KNOWN_KEYS = {
    "Transformer": {"max_seq_length", "do_lower_case", "unpad_inputs"},
    "Pooling": {"pooling_mode", *_MODE_FLAGS.values(), "embedding_dimension", "word_embedding_dimension"},
    "Dense": {"in_features", "out_features", "bias", "activation_function", "use_residual"},
    "LayerNorm": {"dimension"},
    "Normalize": set(),
    "Dropout": {"dropout"},
}
_ON_THE_EMBEDDING = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
# Any other key must be empty, or have this value.
_DEFAULTS: dict[str, Tree] = {
    "Transformer": {
        "transformer_task": "feature-extraction",
        "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
        "module_output_name": "token_embeddings",
    },
    "Pooling": {"include_prompt": True},
}


class CannotPool(ValueError):
    """A repository has a module or an option that cannot be computed exactly. The message is a clause that names it."""


@dataclass(frozen=True)
class TextOptions:
    """What `encode` does to a text before the transformer gets it."""

    max_tokens: int | None = None  # None leaves the limit to the tokenizer and the model.
    lowercases: bool = False
    prompt: str = ""

    def prepared(self, text: str) -> str:
        text = self.prompt + text
        if self.lowercases:
            return text.lower()
        return text


@dataclass(frozen=True)
class SavedModule:
    kind: str  # its class in sentence-transformers
    path: str  # its folder within the repository
    config: Tree

    @property
    def has_weights(self) -> bool:
        return self.kind in ("Dense", "LayerNorm")


@dataclass(frozen=True)
class SentenceModules:
    """What turns the transformer's output into a text's embedding."""

    modes: list[str]  # of pooling
    layers: list[SavedModule]  # after the pooling
    width: int | None  # that the embedding is cut to


def has_modules(folder: Path) -> bool:
    return (folder / "modules.json").exists()


def read_text_options(folder: Path) -> TextOptions:
    transformer = _transformer_config(folder)
    model = _model_config(folder)
    prompts = model.get("prompts") or {}
    return TextOptions(
        max_tokens=transformer.get("max_seq_length"),
        lowercases=bool(transformer.get("do_lower_case")),
        prompt=prompts.get(model.get("default_prompt_name")) or "",
    )


def read_modules(folder: Path) -> SentenceModules:
    """Reads a repository's modules. Raises CannotPool rather than leave anything out."""
    if not has_modules(folder):
        raise CannotPool("it has no modules.json")
    try:
        modules = [_read_module(folder, entry["type"], entry["path"]) for entry in _read_json(folder / "modules.json")]
    except (KeyError, TypeError):
        raise CannotPool("its modules.json is no list of modules") from None
    kinds = [module.kind for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or {"Transformer", "Pooling"} & set(kinds[2:]):
        raise CannotPool(f"its modules are [{', '.join(kinds)}], not one Transformer and then one Pooling")
    _, pooling, *layers = modules
    return SentenceModules(_pooling_modes(pooling.config), layers, _model_config(folder).get("truncate_dim"))


def activation_of(dense: Tree) -> str:
    """Returns the name of a Dense module's activation in `torch.nn`."""
    activation = str(dense.get("activation_function", "torch.nn.Tanh"))
    name = activation.rpartition(".")[2]
    if not activation.startswith("torch.nn.") or name not in _ACTIVATIONS:
        raise CannotPool(f"its activation {activation} is not supported")
    return name


def _read_module(folder: Path, class_name: str, path: str) -> SavedModule:
    library, _, kind = str(class_name).rpartition(".")
    if library.partition(".")[0] != "sentence_transformers" or kind not in _KNOWN_KEYS:
        raise CannotPool(f"its module {class_name} is not supported")
    is_transformer = kind == "Transformer"
    if not re.fullmatch(r"\.?" if is_transformer else r"\d+_\w+", path):
        raise CannotPool(f"its {kind} is in the folder {path!r}, not where sentence-transformers saves it")

    config_file = folder / path / "config.json"
    config = {}
    if is_transformer:
        config = _transformer_config(folder)
    elif config_file.exists() or kind not in ("Normalize", "Dropout"):
        config = _read_object(config_file)
    defaults = _DEFAULTS.get(kind, _ON_THE_EMBEDDING)
    for key, value in config.items():
        if key not in _KNOWN_KEYS[kind] and value not in (None, {}, defaults.get(key)):
            raise CannotPool(f"its {kind} has {key}={json.dumps(value)}, which is not supported")
    if kind == "Dense":
        activation_of(config)
    return SavedModule(kind, path, config)


def _pooling_modes(config: Tree) -> list[str]:
    modes = config.get("pooling_mode") or [mode for mode, flag in _MODE_FLAGS.items() if config.get(flag)] or "mean"
    if not isinstance(modes, list):
        modes = [modes]
    for mode in modes:
        if str(mode) not in _MODE_FLAGS:
            raise CannotPool(f"its pooling mode {mode} is not supported")
    return modes


def _transformer_config(folder: Path) -> Tree:
    """Returns `sentence_bert_config.json`. Early releases named that file after the architecture."""
    for path in (folder / "sentence_bert_config.json", *sorted(folder.glob("sentence_*_config.json"))):
        if path.exists():
            return _read_object(path)
    return {}


def _model_config(folder: Path) -> Tree:
    path = folder / "config_sentence_transformers.json"
    if not path.exists():
        return {}
    return _read_object(path)


def _read_object(path: Path) -> Tree:
    content = _read_json(path)
    if not isinstance(content, dict):
        raise CannotPool(f"{path} is not a JSON object")
    return content


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        raise CannotPool(f"{path} is missing or is not JSON") from None
