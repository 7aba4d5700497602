"""Notices that a module is no longer as it was.

This runs before each call, when the last one has pushed the module out of the CPU's caches. So each test is one loop
in C, which touches as few objects as it can.
"""

import copy
import ctypes
from collections.abc import Iterable, Sequence
from numbers import Real
from operator import attrgetter, getitem
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import dict_version  # which grows with each write
from torch.nn.modules import module as torch_modules

from bench_runner.portable.identity import Identity, attributes_of
from bench_runner.portable.training_mode import RATES
from bench_runner.portable.twins import HOOKS

_SAMPLED_BYTES = 64
_version_of = attrgetter("_version")


def global_hooks() -> list[dict[int, Any]]:
    return [torch_modules._global_forward_pre_hooks, torch_modules._global_forward_hooks]


def addresses_of(tensors: Iterable[Tensor]) -> set[int]:
    return {x.data_ptr() for x in tensors if _has_memory(x)}


class _Entries:
    """Some entries of some dicts, with their values."""

    def __init__(self, entries: Iterable[tuple[dict[str, Any], str]], sized: Sequence[dict[str, Any]]) -> None:
        """The `sized` dicts must also keep their lengths."""
        pairs = list(entries)
        self._holders = [holder for holder, _ in pairs]
        self._keys = [key for _, key in pairs]
        self._values = list(map(getitem, self._holders, self._keys))
        self._lists = [value for value in self._values if isinstance(value, list)]
        self._list_copies = copy.deepcopy(self._lists)
        self._sized = sized
        self._length = sum(map(len, sized))
        self._dicts = list({id(holder): holder for holder in (*self._holders, *sized)}.values())
        self._versions = list(map(dict_version, self._dicts))

    def have_changed(self) -> bool:
        if self._lists != self._list_copies:
            return True
        versions = list(map(dict_version, self._dicts))
        if versions == self._versions:
            return False
        try:
            if list(map(getitem, self._holders, self._keys)) != self._values:
                return True
        except (KeyError, RuntimeError, ValueError):  # An entry is gone, or holds another tensor or array.
            return True
        if sum(map(len, self._sized)) != self._length:
            return True
        self._versions = versions  # Only other entries were written.
        return False


class _Values:
    """Some tensors' values, as far as that can be known without reading them all.

    A write through `.data` leaves no mark on its tensor, so a few bytes of each tensor on the CPU are compared too.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = [x for x in tensors if _has_memory(x)]
        self._versioned = [x for x in self._tensors if not x.is_inference()]
        self._versions = list(map(_version_of, self._versioned))
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        on_host = [x for x in self._tensors if x.is_cpu]
        self._storages = [x.untyped_storage() for x in on_host]  # which keeps the samples' memory from being freed
        self._samples = [sample for x in on_host for sample in _samples_of(x)]
        self._bytes = b"".join(self._samples)

    def have_changed(self) -> bool:
        return (
            list(map(Tensor.data_ptr, self._tensors)) != self._addresses
            or list(map(_version_of, self._versioned)) != self._versions
            or b"".join(self._samples) != self._bytes
        )


def _has_memory(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_nested


def _samples_of(x: Tensor) -> list[memoryview]:
    """Returns a view of the tensor's first bytes. If those are zeros, as in a padding row, also one of its middle."""
    start = x.storage_offset() * x.element_size()
    size = min(x.nbytes, x.untyped_storage().nbytes() - int(start))
    if size <= 0:
        return []
    memory = memoryview((ctypes.c_char * size).from_address(x.data_ptr())).cast("B")
    first = memory[:_SAMPLED_BYTES]
    if any(first):
        return [first]
    return [first, memory[size // 2 :][:_SAMPLED_BYTES]]


class ModelWatch:
    """What decides a module's result: its weights, its layers, and the attributes that it reads."""

    def __init__(self, module: nn.Module, identity: Identity, shared: Iterable[Tensor]) -> None:
        """`shared` are the program's weights that were the module's own memory."""
        attributes = [attribute for attribute in attributes_of(module) if attribute.path in identity.watched]
        entries = [(attribute.holder, attribute.key) for attribute in attributes]
        tensors = [attribute.value for attribute in attributes if isinstance(attribute.value, Tensor)]
        tensors += [x for name, x in module.named_buffers() if name not in identity.unchecked]
        tensors += module.parameters()
        sized: list[dict[str, Any]] = []
        for name, layer in module.named_modules():
            if isinstance(layer, torch.jit.ScriptModule):
                continue
            prefix = f"{name}.".lstrip(".")
            for holder in (layer._parameters, layer._buffers, layer._modules):
                entries += [(holder, key) for key in holder if prefix + key not in identity.unchecked]
            if layer._modules:
                sized.append(layer._modules)
        addresses = addresses_of(tensors)
        tensors += [x for x in shared if x.data_ptr() not in addresses]
        self._entries = _Entries(entries, sized)
        self._values = _Values(tensors)

    def has_changed(self) -> bool:
        return self._entries.have_changed() or self._values.have_changed()


class LayerWatch:
    """What a caller switches on and off: the layers' training mode, their hooks, and attributes such as `forward`."""

    def __init__(self, module: nn.Module, method: str) -> None:
        """`method` is the module's attribute that `apply` adds."""
        layers = list(module.modules())
        self._method = method
        self._attributes = list(map(vars, layers))
        self._attribute_count = self._count_attributes()
        entries = [(holder, "training") for holder in self._attributes if "training" in holder]
        in_training = [holder for holder in self._attributes if holder.get("training")]
        entries += [(holder, key) for holder in in_training for key in RATES if isinstance(holder.get(key), Real)]
        skipped = self._attributes[1:] if method == "forward" else self._attributes
        entries += [(holder, "forward") for holder in skipped if "forward" in holder]
        self._entries = _Entries(entries, sized=self._attributes)
        hooks = [getattr(layer, kind) for layer in layers for kind in HOOKS] + global_hooks()
        self._empty = [holder for holder in hooks if not holder]
        self._filled = [holder for holder in hooks if holder]
        self._copies = list(map(dict, self._filled))

    def has_changed(self) -> bool:
        return any(self._empty) or self._filled != self._copies or self._entries.have_changed()

    def has_other_attributes(self) -> bool:
        return self._count_attributes() != self._attribute_count

    def _count_attributes(self) -> int:
        return sum(map(len, self._attributes)) - (self._method in self._attributes[0])
