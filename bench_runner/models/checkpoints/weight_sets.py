"""Finds the sets of weights that a checkpoint holds for a model, such as the trained ones and their moving average.

A set is found by fitting the model, wherever it lies: in any nested dictionary or list, and under any prefix.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

# In the order in which they are taken without being asked for. Stored signatures depend on that order.
_USUAL_PLACES = ("state_dict", "model_state_dict", "model", "best_state", "state")
# What torch.compile, activation checkpointing, FSDP and Lightning put into keys.
_WRAPPER = re.compile(r"(?<![^.])_(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module|(forward|original)_module)\.")
# What DataParallel and training classes put into keys. These may also be the names of a model's layers.
_HOLDER = re.compile(r"(?<![^.])(module|model)\.")
_AVERAGED = re.compile(r"(?<![a-zA-Z])(?i:ema|swa|shadow|averaged?|avg)(?![a-z])|EMA|Ema(?![a-z])")
_COUNTER = re.compile(r"(.*\.)?(n_averaged|num_updates|updates|decay|initted|steps?)")
_TOP = "."  # the name of a set that is the whole checkpoint


@dataclass(frozen=True)
class WeightSet:
    """One state dict for the model, as found in a checkpoint."""

    name: str  # what `model.checkpoint_key` calls it
    path: str  # its place in the checkpoint and the prefix of its keys, in full
    state: dict[str, Any]  # by the model's keys, together with the keys that the model lacks
    parameters: int  # how many of the model's parameters it holds in the right shape
    matching_keys: int  # how many of the model's keys it holds
    left_out: tuple[str, ...] = ()  # the keys beside its prefix that belong to no set

    @property
    def is_averaged(self) -> bool:
        return bool(_AVERAGED.search(self.path))

    @property
    def is_in_usual_place(self) -> bool:
        return set(self.path.split(".")) <= {*_USUAL_PLACES, ""}


def find_sets(checkpoint: Any, module: nn.Module) -> list[WeightSet]:
    """All sets in a checkpoint: at least one for each dictionary of tensors, however badly it fits the module."""
    model_keys = _ModelKeys(module)
    sets = []
    for place, state in _state_dicts(checkpoint, model_keys, place=(), ancestors=set()):
        sets += _sets_in(state, place, model_keys)
    return sets


def default_sets(sets: Sequence[WeightSet]) -> list[WeightSet]:
    """The set to load unless the user names one, or several if nothing tells them apart."""
    candidates = plausible_sets(sets) or sets
    in_usual_place = [weights for weights in candidates if weights.is_in_usual_place]
    if in_usual_place:
        return [max(in_usual_place, key=lambda weights: weights.matching_keys)]

    def rank(weights: WeightSet) -> tuple[int, int]:
        # The words for an average are counted, since ema-pytorch keeps both sets under `ema`.
        return len(_AVERAGED.findall(weights.path)), -weights.parameters

    best_rank = min(map(rank, candidates))
    return [weights for weights in candidates if rank(weights) == best_rank]


def sets_named(sets: Sequence[WeightSet], key: str) -> list[WeightSet]:
    """The sets with this name, or else with it as a part of their path. `ema` also finds `model_ema` and the like."""
    matches = [weights for weights in sets if weights.name == key]
    if not matches and key == "ema":
        matches = [weights for weights in sets if _AVERAGED.search(weights.name.rpartition(".")[2])]
    if not matches:
        matches = [weights for weights in sets if f".{_without_wrappers(key)}." in f".{weights.path}."]
    if not matches and key == "ema":
        matches = [weights for weights in sets if weights.is_averaged]
    return matches


def plausible_sets(sets: Sequence[WeightSet]) -> list[WeightSet]:
    """The sets that hold more than half as many of the model's parameters as the best one does."""
    most = max(weights.parameters for weights in sets)
    return [weights for weights in sets if weights.parameters > most / 2]


def shapes_agree(saved: Any, expected: Any) -> bool:
    """False only for two tensors whose shapes are known and differ."""
    if not (isinstance(saved, Tensor) and isinstance(expected, Tensor)):
        return True
    return nn.parameter.is_lazy(expected) or nn.parameter.is_lazy(saved) or saved.shape == expected.shape


class _ModelKeys:
    """The keys of a module's state dict, by each spelling that a checkpoint may have for them."""

    def __init__(self, module: nn.Module) -> None:
        self._tensors = module.state_dict(keep_vars=True)
        self._parameters = dict(module.named_parameters())
        self._parameter_ids = set(map(id, self._parameters.values()))
        self._exact = _unambiguous((_WRAPPER.sub("", key), key) for key in self._tensors)
        self._without_holders = _unambiguous((_HOLDER.sub("", name), key) for name, key in self._exact.items())
        # An average that is kept in buffers has no dots in its names, since a buffer's name may have none.
        self._without_dots = _unambiguous(
            (name.replace(".", separator), key) for name, key in self._exact.items() for separator in ("", "_")
        )

    def is_exact(self, saved_key: str, prefix: str) -> bool:
        """Whether the rest of a saved key, after the prefix, is spelt as in the model."""
        return saved_key.removeprefix(prefix) in self._exact

    def splits(self, saved_key: str) -> Iterator[tuple[str, str]]:
        """Yields each way to split a saved key into a prefix and a key of the model."""
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", saved_key))]
        for start in starts:
            rest = saved_key[start:]
            model_key = self._exact.get(rest) or self._without_holders.get(_HOLDER.sub("", rest))
            if model_key:
                yield saved_key[:start], model_key
        if _AVERAGED.search(saved_key):
            for start in range(starts[-1], len(saved_key)):
                prefix = saved_key[:start]
                model_key = self._without_dots.get(saved_key[start:])
                if model_key and _AVERAGED.search(prefix.rstrip("._")):
                    yield prefix, model_key

    def count_parameters(self, state: Mapping[str, Any]) -> int:
        """How many of the model's parameters a state dict holds in the right shape."""
        held = {
            id(self._tensors[key])
            for key, value in state.items()
            if isinstance(value, Tensor) and shapes_agree(value, self._tensors[key])
        }
        return len(self._parameter_ids & held)

    def name_in_order(self, values: Sequence[Tensor]) -> dict[str, Tensor]:
        """The state dict for a list of all parameters, or of the trainable ones, as torch_ema and diffusers save."""
        trainable = {key: parameter for key, parameter in self._parameters.items() if parameter.requires_grad}
        for parameters in (self._parameters, trainable):
            if len(parameters) == len(values) and all(map(shapes_agree, values, parameters.values())):
                return dict(zip(parameters, values, strict=True))
        return {}


def _unambiguous(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """The key for each spelling, without the spellings that could stand for two keys."""
    distinct = set(pairs)
    counts = Counter(spelling for spelling, _ in distinct)
    return {spelling: key for spelling, key in distinct if counts[spelling] == 1}


def _state_dicts(
    saved: Any, model_keys: _ModelKeys, place: tuple[str, ...], ancestors: set[int]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each nested dictionary that holds tensors, after its dotted place. `ancestors` guards against cycles."""
    if id(saved) in ancestors:
        return
    if isinstance(saved, nn.Module):
        saved = saved.state_dict()
    state: dict[str, Any] = {}
    if isinstance(saved, list | tuple):
        children = {str(index): value for index, value in enumerate(saved)}
        if all(isinstance(value, Tensor) for value in saved):
            state = model_keys.name_in_order(saved)
    elif isinstance(saved, dict):
        state = {key: value for key, value in saved.items() if isinstance(key, str)}
        children = {key: state[key] for key in _USUAL_PLACES if key in state} | state
    else:
        return
    for key, child in children.items():
        yield from _state_dicts(child, model_keys, (*place, key), ancestors | {id(saved)})
    if any(isinstance(value, Tensor) for value in state.values()):
        yield ".".join(place), {_WRAPPER.sub("", key): value for key, value in state.items()}


@dataclass(frozen=True)
class _Prefixed:
    """The part of a state dict that is the model's once one prefix is taken off its keys."""

    prefix: str
    saved_keys: list[str]
    state: dict[str, Any]  # by the model's keys
    parameters: int
    exact_keys: int

    @property
    def rank(self) -> tuple[int, ...]:
        return self.parameters, len(self.state), self.exact_keys, -len(self.prefix)


def _by_prefix(state: dict[str, Any], model_keys: _ModelKeys) -> list[_Prefixed]:
    """The part for each prefix that leads to any of the model's keys, and for no prefix. The best comes first."""
    saved_keys: dict[str, dict[str, str]] = {"": {}}  # by prefix, and then by the model's key
    for saved_key in state:
        for prefix, model_key in model_keys.splits(saved_key):
            keys = saved_keys.setdefault(prefix, {})
            if model_key not in keys or model_keys.is_exact(saved_key, prefix):
                keys[model_key] = saved_key
    parts = []
    for prefix, keys in saved_keys.items():
        values = {model_key: state[saved_key] for model_key, saved_key in keys.items()}
        part = _Prefixed(
            prefix=prefix,
            saved_keys=list(keys.values()),
            state=values,
            parameters=model_keys.count_parameters(values),
            exact_keys=sum(model_keys.is_exact(saved_key, prefix) for saved_key in keys.values()),
        )
        parts.append(part)
    return sorted(parts, key=lambda part: part.rank, reverse=True)


def _sets_in(state: dict[str, Any], place: str, model_keys: _ModelKeys) -> list[WeightSet]:
    """The sets in one state dict: that of the best prefix, and each further plausible one that shares no key."""
    best, *rest = _by_prefix(state, model_keys)
    parts = [best]
    taken = set(best.saved_keys)
    for part in rest:
        if part.parameters > best.parameters / 2 and taken.isdisjoint(part.saved_keys):
            parts.append(part)
            taken.update(part.saved_keys)

    # Unknown keys go to the model too, since its hooks may know them, as those of weight_norm know its former keys.
    unknown: dict[str, dict[str, Any]] = {part.prefix: {} for part in parts}
    left_out = []
    for key, value in state.items():
        if key in taken or not _is_weight(key, value):
            continue
        prefix = max(filter(key.startswith, unknown), key=len, default=None)  # Of nested ones, the longest has the key.
        if prefix is None:
            left_out.append(key)
        else:
            unknown[prefix][key.removeprefix(prefix)] = value

    sets = []
    for part in parts:
        path = _without_wrappers(f"{place}.{part.prefix}")
        name = path or _TOP
        if place and len(parts) == 1:  # The place alone tells it from the others.
            name = place
        weights = WeightSet(
            name=name,
            path=path,
            state=unknown[part.prefix] | part.state,
            parameters=part.parameters,
            matching_keys=len(part.state),
            left_out=tuple(left_out),
        )
        sets.append(weights)
    return sets


def _is_weight(key: str, value: Any) -> bool:
    """Whether a value is a tensor, and not a counter of an average or an optimizer."""
    return isinstance(value, Tensor) and not (_COUNTER.fullmatch(key) and value.shape in ((), (1,)))


def _without_wrappers(path: str) -> str:
    parts = _WRAPPER.sub("", f"{path.rstrip('_')}.").split(".")
    return ".".join(part for part in parts if part not in ("", "module"))
