"""Finds the sets of weights that a checkpoint holds for a model, such as the trained ones and their moving average.

A set is found by fitting the model, wherever it lies: in any nested dictionary or list, and under any prefix.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

# In the order in which they are taken without being asked for. Stored signatures depend on that order.
_USUAL_PLACES = ("state_dict", "model_state_dict", "model", "best_state", "state")
# What torch.compile, activation checkpointing, FSDP and Lightning put into keys.
_WRAPPER = re.compile(r"(?<![^.])_(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module|(forward|original)_module)\.")
# These may also be a model's own names.
_HOLDER = re.compile(r"(?<![^.])(module|model)\.")
_AVERAGED = re.compile(r"(?<![a-zA-Z])(?i:ema|swa|shadow|averaged?|avg)(?![a-z])|EMA|Ema(?![a-z])")
_COUNTER = re.compile(r"(.*\.)?(n_averaged|num_updates|updates|decay|initted|steps?)")
_TOP = "."


@dataclass(frozen=True)
class WeightSet:
    name: str  # what `model.checkpoint_key` calls it
    path: str  # its place and its prefix in full
    state: dict[str, Any]  # by the model's keys, with the keys that the model lacks
    fit: int  # the model's parameters that it holds in the right shape
    matches: int  # the model's keys that it holds
    left_out: tuple[str, ...] = ()  # the keys beside its prefix that belong to no set

    @property
    def is_averaged(self) -> bool:
        return bool(_AVERAGED.search(self.path))

    @property
    def is_in_usual_place(self) -> bool:
        return set(self.path.split(".")) <= {*_USUAL_PLACES, ""}


def find_sets(checkpoint: Any, module: nn.Module) -> list[WeightSet]:
    """At least one for each dictionary of tensors, however badly it fits."""
    own = _OwnKeys(module)
    return [found for place, state in _states(checkpoint, (), own, set()) for found in _sets_in(state, place, own)]


def likeliest(sets: Sequence[WeightSet]) -> list[WeightSet]:
    """The set to load unless one is named, or several if nothing tells them apart."""
    fitting = worth_naming(sets) or sets
    if usual := [one for one in fitting if one.is_in_usual_place]:
        return [max(usual, key=lambda one: one.matches)]
    # By a count, since ema-pytorch keeps both under `ema`.
    ranks = [(len(_AVERAGED.findall(one.path)), -one.fit) for one in fitting]
    return [one for one, rank in zip(fitting, ranks, strict=True) if rank == min(ranks)]


def named(sets: Sequence[WeightSet], key: str) -> list[WeightSet]:
    """By its name, or else by a part of its path. `ema` also finds `model_ema` and the like."""
    tests: list[Callable[[WeightSet], Any]] = [
        lambda one: one.name == key,
        lambda one: key == "ema" and _AVERAGED.search(one.name.rpartition(".")[2]),
        lambda one: f".{_plain_name(key)}." in f".{one.path}.",
        lambda one: key == "ema" and one.is_averaged,
    ]
    return next(filter(None, ([one for one in sets if test(one)] for test in tests)), [])


def worth_naming(sets: Sequence[WeightSet]) -> list[WeightSet]:
    """Without those that hold much less of the model than the best one does."""
    most = max(one.fit for one in sets)
    return [one for one in sets if one.fit > most / 2]


def has_shape_of(value: Any, own: Any) -> bool:
    are_tensors = isinstance(value, Tensor) and isinstance(own, Tensor)
    return not are_tensors or nn.parameter.is_lazy(own) or nn.parameter.is_lazy(value) or value.shape == own.shape


class _OwnKeys:
    """Tells which of the model's keys a saved key stands for."""

    def __init__(self, module: nn.Module) -> None:
        self.tensors = module.state_dict(keep_vars=True)
        self.parameters = dict(module.named_parameters())
        self._parameter_ids = set(map(id, self.parameters.values()))
        self.exact = _unique((_WRAPPER.sub("", key), key) for key in self.tensors)
        self._bare = _unique((_HOLDER.sub("", name), key) for name, key in self.exact.items())
        # An average that is kept in buffers has no dots in its names, since a buffer's name may have none.
        self._undotted = _unique((name.replace(".", dot), key) for name, key in self.exact.items() for dot in ("", "_"))

    def readings(self, key: str) -> Iterator[tuple[str, str]]:
        """Each way to read a saved key as a prefix and a key of the model."""
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
        for start in starts:
            if own := self.exact.get(key[start:]) or self._bare.get(_HOLDER.sub("", key[start:])):
                yield key[:start], own
        if _AVERAGED.search(key):
            for start in range(starts[-1], len(key)):
                if (own := self._undotted.get(key[start:])) and _AVERAGED.search(key[:start].rstrip("._")):
                    yield key[:start], own

    def fit(self, state: Mapping[str, Any]) -> int:
        pairs = ((value, self.tensors[key]) for key, value in state.items() if isinstance(value, Tensor))
        held = (own for value, own in pairs if has_shape_of(value, own))
        return len(self._parameter_ids.intersection(map(id, held)))

    def in_order(self, values: Sequence[Tensor]) -> dict[str, Tensor]:
        """Names a list of all parameters, or of the trainable ones, as torch_ema and diffusers save them."""
        trainable = {key: own for key, own in self.parameters.items() if own.requires_grad}
        for listed in (self.parameters, trainable):
            if len(listed) == len(values) and all(map(has_shape_of, values, listed.values())):
                return dict(zip(listed, values, strict=True))
        return {}


def _unique(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Without the spellings that could stand for two keys."""
    distinct = set(pairs)
    counts = Counter(spelling for spelling, _ in distinct)
    return {spelling: key for spelling, key in distinct if counts[spelling] == 1}


def _states(saved: Any, place: tuple[str, ...], own: _OwnKeys, above: set[int]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each dictionary that holds tensors, with its place."""
    if id(saved) in above:
        return
    if isinstance(saved, nn.Module):
        saved = saved.state_dict()
    if isinstance(saved, list | tuple):
        children = {str(index): value for index, value in enumerate(saved)}
        state = own.in_order(saved) if all(isinstance(value, Tensor) for value in saved) else {}
    elif isinstance(saved, dict):
        state = {key: value for key, value in saved.items() if isinstance(key, str)}
        children = {key: state[key] for key in _USUAL_PLACES if key in state} | state
    else:
        return
    for key, child in children.items():
        yield from _states(child, (*place, key), own, above | {id(saved)})
    if any(isinstance(value, Tensor) for value in state.values()):
        yield ".".join(place), {_WRAPPER.sub("", key): value for key, value in state.items()}


def _sets_in(state: dict[str, Any], place: str, own: _OwnKeys) -> list[WeightSet]:
    sources: dict[str, dict[str, str]] = defaultdict(dict, {"": {}})  # by prefix, the saved key of each own key
    for key in state:
        for prefix, own_key in own.readings(key):
            if own_key not in sources[prefix] or key.removeprefix(prefix) in own.exact:
                sources[prefix][own_key] = key
    matched = {prefix: {own_key: state[key] for own_key, key in keys.items()} for prefix, keys in sources.items()}
    fits = {prefix: own.fit(values) for prefix, values in matched.items()}

    def rank(prefix: str) -> tuple[int, ...]:
        exact = sum(key.removeprefix(prefix) in own.exact for key in sources[prefix].values())
        return fits[prefix], len(sources[prefix]), exact, -len(prefix)

    prefixes: list[str] = []
    taken: set[str] = set()
    for prefix in sorted(sources, key=rank, reverse=True):
        if not prefixes or (fits[prefix] > fits[prefixes[0]] / 2 and taken.isdisjoint(sources[prefix].values())):
            prefixes.append(prefix)
            taken.update(sources[prefix].values())
    spare = [key for key, value in state.items() if key not in taken and _is_weight(key, value)]
    # Of nested prefixes, the longest has the key.
    owners = {key: max((one for one in prefixes if key.startswith(one)), key=len, default=None) for key in spare}

    sets = []
    for prefix in prefixes:
        path = _plain_name(f"{place}.{prefix}")
        # They go to the model too, since its own hooks may know them, as those of weight_norm know its former keys.
        unknown = {key.removeprefix(prefix): state[key] for key in spare if owners[key] == prefix}
        left_out = tuple(key for key in spare if owners[key] is None)
        found = WeightSet(path or _TOP, path, unknown | matched[prefix], fits[prefix], len(matched[prefix]), left_out)
        sets.append(replace(found, name=place) if place and len(prefixes) == 1 else found)
    return sets


def _is_weight(key: str, value: Any) -> bool:
    return isinstance(value, Tensor) and not (_COUNTER.fullmatch(key) and value.shape in ((), (1,)))


def _plain_name(path: str) -> str:
    parts = _WRAPPER.sub("", f"{path.rstrip('_')}.").split(".")
    return ".".join(part for part in parts if part not in ("", "module"))
