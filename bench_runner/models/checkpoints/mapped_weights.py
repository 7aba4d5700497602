"""Copies weights out of a memory-mapped file.

Weights that lie in such a file keep all of it in the peak, even once a mode has replaced most of them.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

_ALIGNMENT = 64  # of torch's own allocations, in bytes


def unmap_weights(module: nn.Module) -> None:
    """Replaces each mapped parameter and buffer of the module by a copy."""
    for parameter in filter(_is_mapped, module.parameters()):
        parameter.data = _copied(parameter.data)
    # Replaced whole, since a buffer may be a view, which holds on to its base.
    copies = {buffer: _copied(buffer) for buffer in filter(_is_mapped, module.buffers())}
    for layer in module.modules():
        for name, buffer in list(layer.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer in copies:
                setattr(layer, name, copies[buffer])


def _is_mapped(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not x.untyped_storage().resizable()


def _copied(x: Tensor) -> Tensor:
    """A copy that is as badly aligned as in the file. An aligned one would run faster than the user's program does."""
    return _copied_to(x, x.data_ptr() % _ALIGNMENT)


def offsets_of(module: nn.Module) -> dict[str, int]:
    """Returns by how many bytes each badly aligned parameter is off."""
    offsets = {name: x.data_ptr() % _ALIGNMENT for name, x in module.named_parameters() if type(x) is nn.Parameter}
    return {name: offset for name, offset in offsets.items() if offset}


def misalign(module: nn.Module, offsets: Mapping[str, int]) -> None:
    """Gives a module that was saved and read again the alignment that it had, and so the speed."""
    for name, parameter in module.named_parameters():
        if name in offsets and parameter.is_cpu:
            parameter.data = _copied_to(parameter.data, offsets[name])


def _copied_to(x: Tensor, offset: int) -> Tensor:
    copy = x.clone()
    if not offset:
        return copy
    storage = torch.UntypedStorage(offset + copy.nbytes)[offset:]
    return copy.new_empty(0).set_(storage, 0, copy.shape, copy.stride()).copy_(copy)
