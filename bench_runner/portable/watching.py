"""Notices, in a few microseconds, that a module is no longer as it was."""

import copy
import ctypes
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter, getitem
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from bench_runner.portable.identity import Identity, attributes_of
from bench_runner.portable.twins import HOOKS

_SAMPLED_BYTES = 64
_version_of = attrgetter("_version")


def global_hooks() -> list[dict[int, Any]]:
    return [torch_modules._global_forward_pre_hooks, torch_modules._global_forward_hooks]


def addresses_of(tensors: Iterable[Tensor]) -> set[int]:
    return {x.data_ptr() for x in tensors if _has_memory(x)}


class _Entries:
    """Some entries of some dicts, with their values. Each test is one loop in C."""

    def __init__(self, entries: Iterable[tuple[dict[str, Any], str]], sized: Sequence[Collection[Any]]) -> None:
        """The `sized` containers must also keep their lengths."""
        pairs = list(entries)
        self._holders = [holder for holder, _ in pairs]
        self._keys = [key for _, key in pairs]
        values = map(getitem, self._holders, self._keys)
        self._values = [copy.deepcopy(value) if isinstance(value, list) else value for value in values]
        self._sized = sized
        self._length = sum(map(len, sized))

    def have_changed(self) -> bool:
        try:
            values = list(map(getitem, self._holders, self._keys))
            return values != self._values or sum(map(len, self._sized)) != self._length
        except (KeyError, RuntimeError, ValueError):  # An entry is gone, or holds another tensor or array.
            return True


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
    size = min(x.nbytes, x.untyped_storage().nbytes() - start)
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
        sized: list[Collection[Any]] = []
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
        self._of_module = vars(module)
        self._method = method
        self._attributes = list(map(vars, layers))
        self._attribute_count = self._count_attributes()
        entries = [(holder, "training") for holder in self._attributes if "training" in holder]
        entries += [(holder, "forward") for holder in self._attributes[1:] if "forward" in holder]
        self._entries = _Entries(entries, sized=[])
        hooks = [getattr(layer, kind) for layer in layers for kind in HOOKS] + global_hooks()
        self._empty = [holder for holder in hooks if not holder]
        self._filled = [holder for holder in hooks if holder]
        self._copies = list(map(dict, self._filled))

    def has_changed(self) -> bool:
        has_other_hooks = any(self._empty) or self._filled != self._copies
        return has_other_hooks or self._entries.have_changed() or self.has_other_attributes()

    def has_other_attributes(self) -> bool:
        return self._count_attributes() != self._attribute_count

    def _count_attributes(self) -> int:
        return sum(map(len, self._attributes)) - (self._method in self._of_module)
