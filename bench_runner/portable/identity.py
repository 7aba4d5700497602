"""Whether a module is the one that was exported: by its weights, its layers, and the attributes that it reads."""

import ctypes
import hashlib
import math
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum
from numbers import Real
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bench_runner.portable.outputs import dense, tensors_in

_HASHED_AT_ONCE = 2**18  # values
_DEEPEST = 3  # as in config.loss.weight
_MOST_ITEMS = 256  # of a list or a dict that counts as a setting
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}


class Weight(NamedTuple):
    shape: tuple[int, ...]
    digest: str  # of its values, in whatever floating type they are held

    @classmethod
    def of(cls, tensor: Tensor) -> "Weight":
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            return cls((), "no values")
        values = dense(tensor.detach())
        if values.is_complex():
            values = torch.view_as_real(values.resolve_conj())
        dtype = torch.float32 if values.is_floating_point() else torch.int64
        if type(values) not in (Tensor, nn.Parameter):  # It may have no memory of its own.
            values = torch.from_numpy(values.to("cpu", dtype, copy=True).numpy())
        digest = hashlib.sha256()
        for piece in values.reshape(-1).split(_HASHED_AT_ONCE):
            # NumPy would keep a tensor's own memory from being resized, so that is read through its address.
            plain = piece.to("cpu", dtype).resolve_neg().contiguous()
            digest.update((ctypes.c_char * plain.nbytes).from_address(plain.data_ptr()))
        return cls(tuple(tensor.shape), digest.hexdigest()[:24])


class Attribute(NamedTuple):
    """A plain value or a tensor that a module holds, perhaps within its config."""

    path: str
    holder: dict[str, Any]  # the `vars` of an object, or a dict
    key: str
    route: tuple[tuple[object, str], ...]  # each object on the way from the module, with the name that is read of it

    @property
    def value(self) -> Any:
        return self.holder[self.key]


class Difference(NamedTuple):
    text: str
    weight: str | None = None  # that differs


@dataclass(frozen=True)
class Identity:
    """What is known of the exported module. It holds no weights, and needs none of the module's code."""

    class_name: str
    weights: Mapping[str, Weight]
    unchecked: Collection[str]  # the tensors that a call writes to, and weights that it cannot reach
    parameter_count: int
    layers: Mapping[str, tuple[str, str]]  # the class of each, and its library's release
    attributes: Mapping[str, str]  # as text, those that a call reads and that may change its result
    watched: Collection[str]  # all the attributes that a call reads
    hooks: Mapping[str, Sequence[str]]  # by layer, such as that of weight_norm
    training: Collection[str]  # the layers that `eval()` leaves in training mode

    def difference(self, module: nn.Module, suspect: str | None = None) -> Difference | None:
        """Returns the first way in which a module is not the exported one. `suspect` is a weight to look at first."""
        return (
            self.weight_difference(module, suspect)
            or self._layer_difference(module)
            or self._attribute_difference(module)
        )

    def weight_difference(self, module: nn.Module, suspect: str | None = None) -> Difference | None:
        """Returns the first weight that is not as it was exported.

        A library's next release may have renamed a weight, so one whose name is unknown is looked for by its values.
        """
        tensors = tensors_of(module)
        names = sorted(tensors.keys() & self.weights.keys())
        names.sort(key=lambda name: (name != suspect, math.prod(self.weights[name].shape)))  # Another model fails soon.
        for name, weight in zip(names, _weights_of([tensors[name] for name in names]), strict=True):
            if weight != self.weights[name]:
                return Difference(f"its weight {name} {_how_it_differs(tensors[name], self.weights[name])}", name)
        unknown = tensors.keys() - self.weights.keys() - set(self.unchecked)
        found = {name: Weight.of(tensors[name]) for name in sorted(unknown)}
        present = {*found.values(), *(weight for name, weight in self.weights.items() if name in tensors)}
        for name, weight in self.weights.items():
            if weight not in present:
                return Difference(f"it has no weight with the values of {name}")
        exported = set(self.weights.values())
        for name, weight in found.items():
            if isinstance(tensors[name], nn.Parameter) and weight not in exported:
                return Difference(f"its weight {name} is not in the export")
        return None

    def _layer_difference(self, module: nn.Module) -> Difference | None:
        """Another release may have renamed a class, and another library may stand in, as timm does for a backbone."""
        has_same_releases = all(_is_installed(release) for _, release in self.layers.values())
        for name, (kind, release) in layers_of(module).items():
            exported_kind, exported_release = self.layers.get(name, (kind, release))
            is_comparable = release == exported_release or (has_same_releases and not (release and exported_release))
            if is_comparable and kind != exported_kind:
                return Difference(f"its layer {name or 'at the top'} is a {kind}, and was a {exported_kind}")
        return None

    def _attribute_difference(self, module: nn.Module) -> Difference | None:
        for attribute in attributes_of(module):
            if attribute.path in self.attributes and as_text(attribute.value) != self.attributes[attribute.path]:
                was = self.attributes[attribute.path]
                return Difference(f"its {attribute.path} is {as_text(attribute.value)}, and was {was}")
        return None


def _weights_of(tensors: Sequence[Tensor]) -> Iterator[Weight]:
    """Yields each tensor's digest. The large ones at the end are hashed on as many threads as torch computes on."""
    threads = torch.get_num_threads()
    count = len(tensors)
    while threads > 1 and count > 1 and _is_large(tensors[count - 1]):
        count -= 1
    yield from map(Weight.of, tensors[:count])
    if count < len(tensors):
        with ThreadPoolExecutor(threads) as pool:
            weights = list(pool.map(Weight.of, tensors[count:]))
        yield from weights


def _is_large(tensor: Tensor) -> bool:
    """Another thread would not wait for the stream that a GPU's tensor is being written on."""
    return tensor.is_cpu and not nn.parameter.is_lazy(tensor) and tensor.numel() >= _HASHED_AT_ONCE


def _how_it_differs(tensor: Tensor, exported: Weight) -> str:
    if tensor.is_meta or nn.parameter.is_lazy(tensor):
        return "holds no values"
    if tuple(tensor.shape) != exported.shape:
        return f"has the shape {list(tensor.shape)}, and had {list(exported.shape)}"
    if tensor.dtype in (torch.float16, torch.bfloat16):
        return f"has other values, perhaps from being cast to {tensor.dtype}"
    return "has other values"


def state_of(module: nn.Module) -> dict[str, Tensor]:
    """Returns the tensors that a checkpoint of the module holds, also those that are packed into one entry."""
    state = {}
    for name, value in nn.Module.state_dict(module, keep_vars=True).items():
        for number, tensor in enumerate(tensors_in(value)):
            state[f"{name}.{number}" if number else name] = tensor
    return state


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_buffers(remove_duplicate=False)) | state_of(module)


def parameter_count(module: nn.Module) -> int:
    return sum(math.prod(weight.shape) for weight in module.parameters() if not nn.parameter.is_lazy(weight))


def layers_of(module: nn.Module) -> dict[str, tuple[str, str]]:
    """Returns each layer's class, with its library's release. The module itself may be of a subclass."""
    layers = {}
    for name, layer in module.named_modules():
        kind = type(layer).__name__
        if isinstance(layer, nn.Sequential):
            layers[name] = (f"sequence of {len(layer)} layers", "")
        elif name:
            layers[name] = (kind, _release_of(type(layer).__module__.partition(".")[0]))
    return layers


def _release_of(library: str) -> str:
    """Returns a library's name and release. It is empty for torch, whose names stay, and for the user's own code."""
    version = getattr(sys.modules.get(library), "__version__", None)
    if library == "torch" or version is None:
        return ""
    return f"{library} {version}"


def _is_installed(release: str) -> bool:
    return release == _release_of(release.partition(" ")[0])


def attributes_of(module: nn.Module) -> Iterator[Attribute]:
    """Yields the attributes of each layer. An object that several hold, as a config, comes once."""
    seen: set[int] = set()

    def within(owner: object, prefix: str, route: tuple[tuple[object, str], ...]) -> Iterator[Attribute]:
        holder = owner if isinstance(owner, dict) else vars(owner)
        for key, value in list(dict.items(holder)):
            if not isinstance(key, str) or key in _OF_EVERY_MODULE:
                continue
            longer_route = (*route, (owner, key))
            if isinstance(value, Tensor) or _is_plain(value):
                yield Attribute(prefix + key, holder, key, longer_route)
            elif len(longer_route) < _DEEPEST and id(value) not in seen and _holds_settings(value):
                seen.add(id(value))
                yield from within(value, f"{prefix}{key}.", longer_route)

    for name, layer in module.named_modules():
        yield from within(layer, f"{name}.".lstrip("."), ())


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return len(value) <= _MOST_ITEMS and all(map(_is_plain, value))
    return value is None or isinstance(value, Real | str | Enum | torch.dtype)


def _holds_settings(value: object) -> bool:
    if isinstance(value, dict):
        return len(value) <= _MOST_ITEMS
    return hasattr(value, "__dict__") and not (callable(value) or isinstance(value, ModuleType))


def as_text(value: object) -> str:
    """Returns a value as text that is the same for equal values, such as a list and a tuple, or 2 and 2.0."""
    if isinstance(value, Tensor):
        return f"a tensor of the shape {list(value.shape)}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_text, value))}]"
    if isinstance(value, Enum):
        return as_text(value.value) if _is_plain(value.value) else value.name
    if isinstance(value, Real) and not isinstance(value, bool):
        return repr(float(value)).removesuffix(".0")
    return repr(value)
