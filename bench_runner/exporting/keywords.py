"""Finds out which of the keywords that pipelines pass to a model of transformers leave its result as it is."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bench_runner.portable.arguments import tensors_within
from bench_runner.portable.binding import Fill, Keywords
from bench_runner.portable.outputs import named_values
from bench_runner.portable.probe import seeded

# Only keywords whose meaning does not depend on the input can be proven on a sample.
_SWITCHES = {"return_dict": True, "use_cache": False, "output_attentions": False, "output_hidden_states": False}
_INPUTS = (
    "attention_mask",
    "head_mask",
    "inputs_embeds",
    "labels",
    "past_key_values",
    "pixel_mask",
    "position_ids",
    "token_type_ids",
)
_FILLS = {
    "attention_mask": [Fill(1, "input_ids", (0, 1)), Fill(1, "input_values", (0, 1))],
    "token_type_ids": [Fill(0, "input_ids", (0, 1))],
    "pixel_mask": [Fill(1, "pixel_values", (0, 2, 3))],
}
_ROUNDING = 1e-5  # A mask of ones may take another kernel than no mask.


def keywords_of(module: nn.Module, call: Mapping[str, Any]) -> Keywords:
    """Returns how a call may differ from the measured one. `call` is a small one of those, by name."""
    if not any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__):
        return Keywords()
    trials = _Trials(module, call)
    same: dict[str, list[object]] = {}
    switches = {name: value for name, value in _SWITCHES.items() if trials.takes(name)}
    unset = dict.fromkeys(name for name in (*switches, *_INPUTS) if trials.takes(name) and not trials.has_tensor(name))
    for changes in (switches, unset):
        for name in trials.neutral_among(changes):
            same.setdefault(name, []).append(changes[name])
    fills = {
        name: fill for name, candidates in _FILLS.items() for fill in candidates if trials.stands_for_none(name, fill)
    }
    return Keywords(
        same=same,
        optional=[name for name in call if name in _SWITCHES and trials.may_leave_out(name)],
        ignored=[name for name, candidates in _FILLS.items() if any(trials.ignores(name, fill) for fill in candidates)],
        fills=fills,
        gives_tuple=True in same.get("return_dict", ()) and trials.gives_tuple(),
    )


class _Trials:
    """Calls of the model that differ from the measured one."""

    def __init__(self, module: nn.Module, call: Mapping[str, Any]) -> None:
        self._module = module
        self._call = dict(call)
        self._parameters = inspect.signature(module.forward).parameters
        padding = getattr(module.config, "pad_token_id", None)
        if isinstance(padding, int) and self.has_tensor("input_ids") and call["input_ids"].shape[-1] > 2:
            # Some models make a missing mask from the ids.
            ids = call["input_ids"].clone()
            ids[..., 1] = padding
            self._call["input_ids"] = ids
        self._expected = self._output(self._call)

    def takes(self, name: str) -> bool:
        kinds = {parameter.kind for parameter in self._parameters.values()}
        return name in self._parameters or inspect.Parameter.VAR_KEYWORD in kinds

    def has_tensor(self, name: str) -> bool:
        return isinstance(self._call.get(name), Tensor)

    def neutral_among(self, changes: Mapping[str, object]) -> list[str]:
        """Returns the changes that give the same result. Mostly all do, which one call shows."""
        if self._gives_the_same(self._call | dict(changes)):
            return list(changes)
        return [name for name, value in changes.items() if self._gives_the_same(self._call | {name: value})]

    def may_leave_out(self, name: str) -> bool:
        return self._gives_the_same(self._without(name))

    def stands_for_none(self, name: str, fill: Fill) -> bool:
        """Whether that tensor gives the same result as leaving the argument out."""
        filled = self._filled(name, fill)
        if filled is None or name not in self._parameters:
            return False
        return _are_same(self._output(self._call | {name: filled}), self._output(self._without(name)))

    def ignores(self, name: str, fill: Fill) -> bool:
        """Whether the model takes such a tensor in its `**kwargs`, and never computes with it."""
        filled = self._filled(name, fill)
        if filled is None or name in self._parameters or name in self._call:
            return False
        with _Uses(filled) as uses:
            output = self._output(self._call | {name: filled}, as_it_is=name)
        return not uses.found and _are_same(output, self._expected)

    def _filled(self, name: str, fill: Fill) -> Tensor | None:
        """Returns the tensor of a fill, if the call has a place for it."""
        like = self._call.get(fill.like)
        if not isinstance(like, Tensor) or not fill.fits(like):
            return None
        if name not in self._call:
            return fill.tensor_for(like, torch.int64)
        if self.has_tensor(name):
            return fill.tensor_for(like, self._call[name].dtype)
        return None

    def gives_tuple(self) -> bool:
        if not isinstance(self._expected, Mapping):
            return False
        return _are_same(self._output(self._call | {"return_dict": False}), tuple(self._expected.values()))

    def _without(self, name: str) -> dict[str, Any]:
        return {other: value for other, value in self._call.items() if other != name}

    def _gives_the_same(self, call: Mapping[str, Any]) -> bool:
        return _are_same(self._output(call), self._expected)

    def _output(self, call: Mapping[str, Any], as_it_is: str | None = None) -> Any:
        """Returns the model's output for copies of the tensors, or None if it fails."""
        copies = {name: x.clone() for name, x in call.items() if isinstance(x, Tensor) and name != as_it_is}
        try:
            with seeded(tensors_within(call)[0].device):
                return self._module(**dict(call) | copies)
        except Exception:
            return None


class _Uses(TorchFunctionMode):
    """Notices any operation on one tensor."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self._tensor = tensor
        self.found = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found |= any(x is self._tensor for x in tensors_within((args, kwargs)))
        return function(*args, **kwargs or {})


def _are_same(output: Any, expected: Any) -> bool:
    if output is None or type(output) is not type(expected) or len(output) != len(expected):
        return False
    found = dict(named_values(output))
    wanted = dict(named_values(expected))
    return found.keys() == wanted.keys() and all(_is_close(found[name], x) for name, x in wanted.items())


def _is_close(found: Tensor, wanted: Tensor) -> bool:
    if found.shape != wanted.shape or found.dtype != wanted.dtype:
        return False
    if torch.equal(found, wanted):
        return True
    return wanted.is_floating_point() and bool((found - wanted).norm() <= _ROUNDING * wanted.norm())
