"""Loads a checkpoint's weights into a model."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

_CONTAINERS = ("state_dict", "model_state_dict", "model", "best_state", "state")
_PREFIX = re.compile(r"(module|model)\.")
_MOST_LISTED = 3


def load_weights(module: nn.Module, checkpoint: Any, name: str, strict: bool) -> dict[str, Any]:
    """Returns the columns that say what was loaded. `name` is the file's, for messages."""
    own = module.state_dict()
    candidates = [renamed for state in _state_dicts(checkpoint) for renamed in _spellings(state)]
    if not candidates:
        keys = f" Its keys: {_listed(list(map(str, checkpoint)))}." if isinstance(checkpoint, Mapping) else ""
        raise ValueError(f"{name} holds no weights, neither at its top nor under {', '.join(_CONTAINERS)}.{keys}")
    state = max(candidates, key=lambda candidate: len(candidate.keys() & own.keys()))
    misshapen = {
        key: f"{key} is {list(value.shape)} instead of {list(own[key].shape)}"
        for key, value in state.items()
        if isinstance(value, Tensor)
        and key in own
        and not nn.parameter.is_lazy(own[key])
        and value.shape != own[key].shape
    }
    fitting = {key: value for key, value in state.items() if key not in misshapen}
    # Through a hook, since a model that overrides load_state_dict, as Demucs does, may return nothing.
    results: list[Any] = []
    with module.register_load_state_dict_post_hook(lambda _, result: results.append(result)):
        module.load_state_dict(fitting, strict=False)
    result = results[-1]
    # safetensors keeps one name of each tied weight.
    tensors = module.state_dict(keep_vars=True)
    loaded = {id(tensors[key]) for key in fitting.keys() & tensors.keys()}
    mismatch = {
        "missing": [key for key in result.missing_keys if key not in misshapen and id(tensors[key]) not in loaded],
        "unexpected": result.unexpected_keys,
        "misshapen": list(misshapen.values()),
    }
    if not any(mismatch.values()):
        return {"weights": "checkpoint"}
    summary = "; ".join(f"{len(keys)} {kind} ({_listed(keys)})" for kind, keys in mismatch.items() if keys)
    print(f"The keys of {name} that do not match: {mismatch}")  # all of them, for the log
    if strict or not loaded:
        fix = "model.strict=false loads the rest." if loaded else "It seems to be another model's."
        raise ValueError(f"The keys of {name} do not match the model: {summary}. {fix}")
    return {
        "weights": "partial" if mismatch["missing"] or misshapen else "checkpoint",
        "checkpoint_mismatch": mismatch,
        "warnings": [f"Some keys of the checkpoint do not match the model: {summary}."],
    }


def _state_dicts(checkpoint: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(checkpoint, nn.Module):
        yield checkpoint.state_dict()
    elif isinstance(checkpoint, Mapping):
        for key in _CONTAINERS:
            yield from _state_dicts(checkpoint.get(key))
        if all(isinstance(key, str) for key in checkpoint) and any(isinstance(v, Tensor) for v in checkpoint.values()):
            yield checkpoint


def _spellings(state: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """With one wrapper's prefix after another taken off, since a model's own keys may start with `model.` too."""
    renamed = {key.replace("_orig_mod.", ""): value for key, value in state.items()}
    yield renamed
    while any(_PREFIX.match(key) for key in renamed):
        renamed = {key.partition(".")[2] if _PREFIX.match(key) else key: value for key, value in renamed.items()}
        yield renamed


def _listed(keys: list[str]) -> str:
    return ", ".join(keys[:_MOST_LISTED]) + (", ..." if len(keys) > _MOST_LISTED else "")
