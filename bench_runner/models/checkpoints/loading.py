"""Loads a checkpoint's weights into a module, and reports which keys did not match."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from bench_runner.core.columns import Figures
from bench_runner.models.checkpoints.weight_sets import (
    WeightSet,
    default_sets,
    find_sets,
    plausible_sets,
    sets_named,
    shapes_agree,
)

_SHARD = re.compile(r"-\d+-of-\d+\.\w+$")
_MOST_LISTED = 3
_MOST_SETS_LISTED = 12


def load_weights(module: nn.Module, checkpoint: Any, name: str, strict: bool, key: str | None = None) -> Figures:
    """Loads one set of weights, and returns the columns that say what was loaded.

    `name` is the checkpoint's file, for messages. `key` is `model.checkpoint_key`.
    """
    sets = find_sets(checkpoint, module)
    if not sets:
        problem = f"{name} holds no weights."
        if isinstance(checkpoint, Mapping):
            problem += f" Its keys: {_listed(list(map(str, checkpoint)))}."
        raise ValueError(problem)
    chosen = _choose(sets, module, key=key, name=name, strict=strict)
    others = [weights for weights in plausible_sets(sets) if weights is not chosen]

    facts: Figures = {}
    warnings = []
    if others and key is None:
        facts["weight_set"] = chosen.name
        facts["other_weight_sets"] = [weights.name for weights in others]
        warnings.append(
            f"The weights are the checkpoint's {chosen.name!r}. model.checkpoint_key chooses another set: "
            f"{_names(others)}."
        )
    if chosen.left_out:
        warnings.append(f"Keys beside the checkpoint's {chosen.path!r} were left out: {_listed(chosen.left_out)}.")

    state = chosen.state
    trained = _trained_set_behind(chosen, others)
    if trained is not None:
        state = _complete_average(state, trained.state, module)
        filled_in = trained.parameters - chosen.parameters
        if filled_in > 0:
            warnings.append(f"{trained.name!r} fills in {filled_in} of the parameters, which {chosen.name!r} lacks.")

    mismatch, has_loaded = _load_matching(module, state)
    facts["weights"] = "checkpoint"
    if any(mismatch.values()):
        summary = "; ".join(f"{len(keys)} {kind} ({_listed(keys)})" for kind, keys in mismatch.items() if keys)
        print(f"The keys of {name} that do not match: {mismatch}")  # all of them, for the log
        if strict or not has_loaded:
            advice = _advice(name, has_loaded, chosen, others)
            raise ValueError(f"The keys of {name} do not match the model: {summary}. {advice}")
        if mismatch["missing"] or mismatch["misshapen"]:
            facts["weights"] = "partial"
        facts["checkpoint_mismatch"] = mismatch
        warnings.append(f"Some keys of the checkpoint do not match the model: {summary}.")
    if warnings:
        facts["warnings"] = warnings
    return facts


def _choose(sets: Sequence[WeightSet], module: nn.Module, *, key: str | None, name: str, strict: bool) -> WeightSet:
    """The set to load. Raises if `key` names none, or if the choice would be a guess."""
    candidates = default_sets(sets) if key is None else sets_named(sets, key)
    if not candidates:
        raise ValueError(
            f"{name} has no set of weights named {key!r}. "
            f"Set model.checkpoint_key to one of: {_names(plausible_sets(sets) or sets)}."
        )
    best = max(candidates, key=lambda weights: (weights.parameters, weights.matching_keys))
    plausible = plausible_sets(candidates)
    # Then the list of the keys that do not match helps more than a choice among sets.
    will_not_load = strict and best.parameters < len(list(module.parameters())) and key is None
    if len(plausible) > 1 and not will_not_load:
        raise ValueError(
            f"{name} holds several sets of weights. Set model.checkpoint_key to one of: {_names(plausible)}."
        )
    return best


def _trained_set_behind(chosen: WeightSet, others: Sequence[WeightSet]) -> WeightSet | None:
    """The set that `chosen` is a moving average of, if it is an average and only one set can be that."""
    if not (chosen.is_averaged and chosen.parameters and others):
        return None
    candidates = default_sets(others)
    if len(candidates) == 1:
        return candidates[0]
    return None


def _complete_average(average: dict[str, Any], trained: dict[str, Any], module: nn.Module) -> dict[str, Any]:
    """The average, with the trained values of what it seldom has: the buffers, and the parameters that were frozen.

    Tensors are told apart by identity, since an average has only one name of each tied weight.
    """
    tensors = module.state_dict(keep_vars=True)
    averaged = {id(tensors[key]) for key in average.keys() & tensors.keys()}
    rest = {key: value for key, value in trained.items() if key in tensors and id(tensors[key]) not in averaged}
    return average | rest


def _load_matching(module: nn.Module, state: Mapping[str, Any]) -> tuple[dict[str, list[str]], bool]:
    """Loads the values that match. Returns the other keys by kind of mismatch, and whether any value was loaded."""
    expected = module.state_dict()
    misshapen = {
        key: f"{key} is {list(value.shape)} instead of {list(expected[key].shape)}"
        for key, value in state.items()
        if not shapes_agree(value, expected.get(key))
    }
    loadable = {key: value for key, value in state.items() if key not in misshapen}
    # The result comes through a hook, since a model that overrides load_state_dict, as Demucs does, may return nothing.
    results: list[Any] = []
    with module.register_load_state_dict_post_hook(lambda _, result: results.append(result)):
        module.load_state_dict(loadable, strict=False)
    result = results[-1]
    # safetensors keeps one name of each tied weight.
    tensors = module.state_dict(keep_vars=True)
    loaded = {id(tensors[key]) for key in loadable.keys() & tensors.keys()}
    mismatch = {
        "missing": [key for key in result.missing_keys if key not in misshapen and id(tensors.get(key)) not in loaded],
        "unexpected": result.unexpected_keys,
        "misshapen": list(misshapen.values()),
    }
    return mismatch, bool(loaded)


def _advice(name: str, has_loaded: bool, chosen: WeightSet, others: Sequence[WeightSet]) -> str:
    """What the user can do about keys that do not match."""
    if _SHARD.search(name):
        advice = "It is one shard of several. Name their folder or their .index.json."
    elif has_loaded:
        advice = "model.strict=false loads the rest."
    else:
        advice = "It seems to be another model's."
    if others:
        advice += f" That is its set {chosen.name!r}, and model.checkpoint_key chooses another: {_names(others)}."
    return advice


def _names(sets: Iterable[WeightSet]) -> str:
    return _listed([repr(weights.name) for weights in sets], _MOST_SETS_LISTED)


def _listed(keys: Sequence[str], most: int = _MOST_LISTED) -> str:
    if len(keys) > most:
        keys = [*keys[:most], "..."]
    return ", ".join(keys)
