"""Loads a checkpoint's weights into a model."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from bench_runner.models.checkpoints.weight_sets import (
    WeightSet,
    find_sets,
    has_shape_of,
    likeliest,
    named,
    worth_naming,
)

_SHARD = re.compile(r"-\d+-of-\d+\.\w+$")
_MOST_LISTED = 3
_MOST_SETS_LISTED = 12


def load_weights(module: nn.Module, checkpoint: Any, name: str, strict: bool, key: str | None = None) -> dict[str, Any]:
    """Returns the columns that say what was loaded. `name` is the file's, for messages, and `key` names a set in it."""
    sets = find_sets(checkpoint, module)
    if not sets:
        keys = f" Its keys: {_listed(list(map(str, checkpoint)))}." if isinstance(checkpoint, Mapping) else ""
        raise ValueError(f"{name} holds no weights.{keys}")
    chosen = _choose(sets, key, name, module, strict)
    state, warnings = chosen.state, []
    others = [one for one in worth_naming(sets) if one is not chosen]
    unchosen = (
        {"weight_set": chosen.name, "other_weight_sets": [one.name for one in others]} if others and key is None else {}
    )
    if unchosen:
        warnings.append(
            f"The weights are the checkpoint's {chosen.name!r}. model.checkpoint_key chooses another set: "
            f"{_names(others)}."
        )
    if chosen.left_out:
        warnings.append(f"Keys beside the checkpoint's {chosen.path!r} were left out: {_listed(chosen.left_out)}.")
    if chosen.is_averaged and chosen.fit and others and len(plain := likeliest(others)) == 1:
        state = _completed(state, plain[0].state, module)
        if (lacking := plain[0].fit - chosen.fit) > 0:
            warnings.append(f"{plain[0].name!r} fills in {lacking} of the parameters, which {chosen.name!r} lacks.")

    mismatch, has_loaded = _load(module, state)
    if not any(mismatch.values()):
        return {"weights": "checkpoint"} | unchosen | ({"warnings": warnings} if warnings else {})
    summary = "; ".join(f"{len(keys)} {kind} ({_listed(keys)})" for kind, keys in mismatch.items() if keys)
    print(f"The keys of {name} that do not match: {mismatch}")  # all of them, for the log
    if strict or not has_loaded:
        fix = "model.strict=false loads the rest." if has_loaded else "It seems to be another model's."
        if _SHARD.search(name):
            fix = "It is one shard of several. Name their folder or their .index.json."
        if others:
            fix += f" That is its set {chosen.name!r}, and model.checkpoint_key chooses another: {_names(others)}."
        raise ValueError(f"The keys of {name} do not match the model: {summary}. {fix}")
    return unchosen | {
        "weights": "partial" if mismatch["missing"] or mismatch["misshapen"] else "checkpoint",
        "checkpoint_mismatch": mismatch,
        "warnings": [*warnings, f"Some keys of the checkpoint do not match the model: {summary}."],
    }


def _choose(sets: Sequence[WeightSet], key: str | None, name: str, module: nn.Module, strict: bool) -> WeightSet:
    candidates = likeliest(sets) if key is None else named(sets, key)
    if not candidates:
        raise ValueError(
            f"{name} has no set of weights named {key!r}. "
            f"Set model.checkpoint_key to one of: {_names(worth_naming(sets) or sets)}."
        )
    first = max(candidates, key=lambda one: (one.fit, one.matches))
    rivals = worth_naming(candidates)
    will_not_load = strict and first.fit < len(list(module.parameters())) and key is None
    if len(rivals) > 1 and not will_not_load:
        raise ValueError(f"{name} holds several sets of weights. Set model.checkpoint_key to one of: {_names(rivals)}.")
    return first


def _completed(average: dict[str, Any], plain: dict[str, Any], module: nn.Module) -> dict[str, Any]:
    """An average seldom has the buffers, or the parameters that were frozen. It has one name of each tied weight."""
    own = module.state_dict(keep_vars=True)
    held = {id(own[key]) for key in average.keys() & own.keys()}
    return average | {key: value for key, value in plain.items() if key in own and id(own[key]) not in held}


def _load(module: nn.Module, state: Mapping[str, Any]) -> tuple[dict[str, list[str]], bool]:
    """Loads what fits. Returns the keys that do not, and whether any did."""
    own = module.state_dict()
    misshapen = {
        key: f"{key} is {list(value.shape)} instead of {list(own[key].shape)}"
        for key, value in state.items()
        if not has_shape_of(value, own.get(key))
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
        "missing": [key for key in result.missing_keys if key not in misshapen and id(tensors.get(key)) not in loaded],
        "unexpected": result.unexpected_keys,
        "misshapen": list(misshapen.values()),
    }
    return mismatch, bool(loaded)


def _names(sets: Iterable[WeightSet]) -> str:
    return _listed([repr(one.name) for one in sets], _MOST_SETS_LISTED)


def _listed(keys: Sequence[str], most: int = _MOST_LISTED) -> str:
    return ", ".join(keys[:most]) + (", ..." if len(keys) > most else "")
